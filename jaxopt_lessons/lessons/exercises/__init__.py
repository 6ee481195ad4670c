"""Exercises in writing an optimizer's step, and a checker that explains what went wrong."""

from jaxopt_lessons.lessons.exercises.catalogue import EXERCISES, Exercise, starter
from jaxopt_lessons.lessons.exercises.checker import Verdict, check, check_file

__all__ = ["EXERCISES", "Exercise", "Verdict", "check", "check_file", "starter"]
