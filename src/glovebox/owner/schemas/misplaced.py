"""Where a property that went unused would have been acted on."""

from glovebox.owner.schemas import model

_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_CONSTRAINTS = {*_BOUNDS, "required", "enum", "unique", "maxLength"}
_OF_FIELDS = {"type", "format", "categories", "categoriesOrdered", "missingValues", "trueValues"}
_OF_FIELDS |= {"falseValues", "decimalChar", "groupChar", "bareNumber"}
_OF_FIELDS |= {model.ROLE, model.UNIT, model.DATE_ORDER, model.SHAPE, model.DTYPE}


def hint_in_schema(key: str) -> str:
    if key in _CONSTRAINTS:
        return """ (it belongs in a field's "constraints")"""
    return " (it belongs in a field)" if key in _OF_FIELDS else ""


def hint_in_field(key: str) -> str:
    if key in _CONSTRAINTS:
        return f""" (it belongs in the field's "constraints": {{"{key}": ...}})"""
    if key in ("primaryKey", "fieldsMatch"):
        return ' (it belongs beside "fields")'
    return " (it is for the types string and integer)" if key == "categories" else ""


def hint_in_constraints(key: str) -> str:
    if key in _OF_FIELDS:
        return ' (it belongs beside "name", outside "constraints")'
    return " (it is for numbers and times: check the type)" if key in _BOUNDS else ""
