"""The transforms of a training recipe that stand around its optimizer."""
