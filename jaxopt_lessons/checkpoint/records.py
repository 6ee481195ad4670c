"""Matching the parts of two states for one recipe, which may divide it into different transforms.

A record is the state of one transform: a NamedTuple, or the dict that it is restored as. A chain is
a sequence of records and of other chains. optax's `adamw` is a chain of three records, and ours is
one, so fields are matched by name and in order, whichever record of a chain they are in.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath

from jaxopt_lessons.checkpoint.arrays import (
    ArraysByPath,
    dequantize_slot,
    fill_template,
    flatten_by_path,
    read_field,
)
from jaxopt_lessons.engine.rule import RULE_CLASSES
from jaxopt_lessons.engine.schema import StateSchema
from jaxopt_lessons.engine.state import RuleState, get_schema
from jaxopt_lessons.numerics.dtypes import upcast_tree
from jaxopt_lessons.pytree.dataclass import PyTree, get_fields, is_namedtuple
from jaxopt_lessons.pytree.paths import format_names

type Fields = dict[str, PyTree]

# The transforms of a chain count the same updates, so the count of one can replace another's.
_COUNT_FIELDS = {"count", "roundings"}
# `inject_hyperparams` stores these, and our optimizers have more hyperparameters than optax's.
_HYPERPARAMETER_FIELDS = {"hyperparams", "hyperparams_states"}


def convert_node(old: PyTree, template: PyTree, location: str, params: optax.Params) -> PyTree:
    """A state like `template` with the values of `old`. `location` names it in error messages."""
    has_records = any(map(is_namedtuple, jax.tree.leaves(template, is_leaf=is_namedtuple)))
    if has_records and isinstance(template, Mapping):
        return _convert_by_label(old, template, location, params)
    if has_records and isinstance(template, list | tuple):
        chain = _OldChain(list(_parse_records(old, location)), params)
        state = chain.fill(template, location)
        _check_all_consumed([record.fields for record in chain.records], location)
        return state
    return fill_template(template, read_field(old, template, location, params), location)


@dataclasses.dataclass
class _Record:
    """An old record: the original node, its count, and the fields that are not consumed yet."""

    source: PyTree
    count: jax.Array | None
    fields: Fields
    is_schedule: bool


@dataclasses.dataclass
class _OldChain:
    records: list[_Record]
    params: optax.Params

    def fill(self, template: PyTree, location: str) -> optax.OptState:
        """Build the state of a transform, or of a chain, from the remaining records."""
        if not jax.tree.leaves(template):
            return template
        if isinstance(template, RuleState):
            return self._fill_rule(template, location)
        if is_namedtuple(template):
            return template._replace(**self._fill_fields(template._asdict(), location))
        if isinstance(template, Mapping):
            old = self._pop_labels(template, location)
            return convert_node(old, template, location, self.params)
        return type(template)(self.fill(x, f"{location}[{i}]") for i, x in enumerate(template))

    def _fill_fields(self, templates: Fields, location: str) -> Fields:
        fields, counts = {}, []
        for name, template in templates.items():
            if name in _COUNT_FIELDS or (_has_only_counts(template) and not self._find(name)):
                continue
            record, field_location = self._get_record([name], location), f"{location}.{name}"
            old = record.fields.pop(name)
            counts.append(record.count)
            if name in _HYPERPARAMETER_FIELDS:
                arrays = flatten_by_path(template) | flatten_by_path(old)
                fields[name] = fill_template(template, arrays, field_location)
            else:
                fields[name] = convert_node(old, template, field_location, self.params)
        counts += [*self._get_schedule_counts(), *(record.count for record in self.records)]
        if (count := next((x for x in counts if x is not None), None)) is not None:
            for name in _COUNT_FIELDS & templates.keys():
                fields[name] = fill_template(templates[name], {(): count}, f"{location}.{name}")
        return fields

    def _fill_rule(self, template: PyTree, location: str) -> optax.OptState:
        schema, templates = get_schema(template), _drop_empty(template._asdict())
        del templates["count"]
        slots: dict[str, ArraysByPath] = {}
        partitions = self._pop_partitions(location) if schema.is_partitioned_in_optax else []
        counts = self._get_schedule_counts()
        while (missing := [name for name in templates if name not in slots]) or partitions:
            record = partitions.pop() if partitions else self._get_record(missing, location)
            _check_same_moments(record.source, template, location)
            fields, record.fields = schema.import_fields(record.fields, location), {}
            counts.append(fields.pop("count", record.count))
            # optax's schedule-free optimizers wrap another, whose fields are ours too.
            self.records += _parse_records(fields.pop("base_optimizer_state", None), location)
            for name, old in fields.items():
                field_template = templates.get(name, next(iter(templates.values())))
                arrays = read_field(old, field_template, f"{location}.{name}", self.params)
                if arrays := _drop_placeholders(schema, arrays, templates.get(name)):
                    slots[name] = slots.get(name, {}) | arrays
            slots = _derive_slots(schema, slots, templates)
        _check_all_consumed([{k: x for k, x in slots.items() if k not in templates}], location)
        fields = {k: fill_template(x, slots[k], f"{location}.{k}") for k, x in templates.items()}

        counts = [count for count in counts if count is not None]
        if not all(np.array_equal(count, counts[0]) for count in counts):
            raise ValueError(
                f"{location}.count serves the rule and its schedules, but the old counts differ: "
                f"{format_names({str(count) for count in counts})}."
            )
        if counts:
            fields["count"] = fill_template(template.count, {(): counts[0]}, f"{location}.count")
        elif schema.requires_count:
            raise ValueError(f"The old state has nothing for {location}.count.")
        return template._replace(**fields)

    def _pop_partitions(self, location: str) -> list[_Record]:
        """The records inside an `optax.partition` that corresponds to one rule of ours."""
        if not (records := self._find("inner_states")) or self._find("mu"):
            return []
        masked = _parse_records(list(records[0].fields.pop("inner_states").values()), location)
        return list(_parse_records([x.fields.get("inner_state") for x in masked], location))

    def _pop_labels(self, template: Mapping[object, PyTree], location: str) -> Fields:
        labels = list(map(str, template))
        if _has_only_counts(template) and not self._find(*labels):
            return {}
        record = self._get_record(labels, location)
        states, record.fields = record.fields, {}
        return states

    def _get_schedule_counts(self) -> list[PyTree]:
        return [record.count for record in self.records if record.is_schedule]

    def _find(self, *names: str) -> list[_Record]:
        return [record for record in self.records if record.fields.keys() & set(names)]

    def _get_record(self, names: Sequence[str], location: str) -> _Record:
        if records := self._find(*names):
            return records[0]
        remaining = {name for record in self.records for name in record.fields}
        detail = f" Its remaining fields are {format_names(remaining)}." if remaining else ""
        raise ValueError(f"The old state has nothing for {location}.{names[0]}.{detail}")


def _parse_records(old: PyTree, location: str) -> Iterator[_Record]:
    """The non-empty records of a chain, and of the chains in it."""
    if not jax.tree.leaves(old):
        return
    node = get_fields(old) or old
    if isinstance(node, Mapping) and all(str(key).isdigit() for key in node):
        node = [node[key] for key in sorted(node, key=int)]  # a tuple, as Flax saves it
    if isinstance(node, list | tuple):
        for member in node:
            yield from _parse_records(member, location)
    elif isinstance(node, Mapping):
        fields = _drop_empty(node)
        counts = jax.tree.leaves([fields.pop(x) for x in sorted(_COUNT_FIELDS & fields.keys())])
        yield _Record(old, next(iter(counts), None), fields, "count" in node and not fields)
    else:
        raise ValueError(
            f"The old {location} holds a bare {type(old).__name__}, not a transform's state."
        )


def _convert_by_label(
    old: PyTree, template: Mapping[object, PyTree], location: str, params: optax.Params
) -> PyTree:
    """Convert states that are stored by label, as in `partition` and `named_chain`."""
    if not isinstance(old, Mapping):
        raise ValueError(
            f"{location} has the labels {format_names(template)}, but the old one has none."
        )
    old_states = _drop_empty(old)

    def convert_state(path: KeyPath, state: PyTree) -> PyTree:
        label = jax.tree_util.keystr(path, simple=True)
        return convert_node(old_states.pop(label, None), state, f"{location}.{label}", params)

    states = jax.tree.map_with_path(convert_state, template, is_leaf=lambda x: x is not template)
    _check_all_consumed([old_states], location)
    return states


def _check_same_moments(old: PyTree, template: PyTree, location: str) -> None:
    """Raise an error for the state of another optimizer that also has `mu` and `nu`."""
    schema = get_schema(template)
    if not schema.optax_types or "mu" not in template._fields:
        return
    if isinstance(old, RuleState):
        is_foreign = bool(get_schema(old).optax_types) and get_schema(old) is not schema
    else:
        schemas = (cls.state_schema for cls in RULE_CLASSES.values())
        is_ambiguous = any(isinstance(old, x.optax_types) for x in schemas)
        is_foreign = is_ambiguous and not isinstance(old, schema.optax_types)
    if is_foreign:
        raise ValueError(
            f"{location} is {type(template).__name__}, but the old mu and nu are those of "
            f"{type(old).__name__}."
        )


def _drop_placeholders(schema: StateSchema, arrays: ArraysByPath, template: PyTree) -> ArraysByPath:
    expected = flatten_by_path(template)
    return {k: x for k, x in arrays.items() if k in expected or not schema.is_placeholder(x)}


def _derive_slots(
    schema: StateSchema, slots: dict[str, ArraysByPath], expected: Collection[str]
) -> dict[str, ArraysByPath]:
    """Replace the slots that the rule now stores in another form by the slots of that form."""
    if set(expected) <= slots.keys() or slots.keys() <= set(expected):
        return slots
    derived: dict[str, ArraysByPath] = {}
    for path in next(iter(slots.values())):
        leaf_slots = {name: dequantize_slot(x[path]) for name, x in slots.items() if path in x}
        leaf_slots = upcast_tree(jax.tree.map(jnp.asarray, leaf_slots))
        for name, array in schema.derive_slots(leaf_slots).items():
            derived.setdefault(name, {})[path] = array
    if not derived.keys() & set(expected):
        return slots
    return {name: arrays for name, arrays in (slots | derived).items() if name in expected}


def _check_all_consumed(remaining: Sequence[Mapping[str, PyTree]], location: str) -> None:
    if names := {k for fields in remaining for k, x in fields.items() if not _has_only_counts(x)}:
        raise ValueError(
            f"The old {location} has {format_names(names)}, which `tx` does not store."
        )


def _drop_empty(fields: Mapping[PyTree, PyTree]) -> Fields:
    return {str(name): field for name, field in fields.items() if jax.tree.leaves(field)}


def _has_only_counts(state: PyTree) -> bool:
    """Whether a part of a state may be missing on the other side: optax counts only if it must."""
    return all(_COUNT_FIELDS.intersection(path[-1:]) for path in flatten_by_path(state))
