"""Arguments and results as JSON, driven by a handler's annotations.

Whatever is encoded is decoded again at once and compared with the original, so a value that would
reach the other side changed is refused while someone is still there to hear of it. What JSON can't
say, such as a time's zone, is stored after it; see `details`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from typing import Any, Never, NoReturn, NotRequired, Required, Unpack, get_args, get_origin

import typing_extensions
from pydantic import PydanticSchemaGenerationError, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import from_json
from typing_extensions import TypedDict, is_typeddict

from asyncqueue.errors import ConfigurationError, InvalidArguments, InvalidResult
from asyncqueue.values import batch_hints, details, refusals
from asyncqueue.values.data import decode_data, is_misread
from asyncqueue.values.plain import Accepted, accepted, fits
from asyncqueue.values.shapes import Changed, Shape
from asyncqueue.values.signatures import VARIADIC, Signature, first_line, is_async
from asyncqueue.values.sizes import LARGEST, TooLarge, survey

_ITEM = "item"


class Codec:
    """One task's signature. Annotations are read on first use, once forward references exist.

    With `batch`, the function takes a list and returns a list, and this is the codec of one job:
    its one argument, `item`, and its one result.
    """

    def __init__(self, name: str, function: Callable[..., Any], *, batch: bool = False) -> None:
        self._name = name
        self._function = function
        self._batch = batch
        try:
            self._declared = Signature(name, function)
        except ValueError:
            raise ConfigurationError(
                f"{name}(): cannot read its signature; wrap it in a function of your own"
            ) from None
        self._signature = self._declared.signature
        if batch:
            first = next(iter(self._declared.parameters), None)
            if first is None or first.kind > first.POSITIONAL_OR_KEYWORD:
                raise ConfigurationError(
                    f"{name}(): a batch handler takes a list of items as its first parameter"
                )
            item = Parameter(_ITEM, Parameter.POSITIONAL_OR_KEYWORD)
            self._signature = self._signature.replace(parameters=[item])
        self._parameters = list(self._signature.parameters.values())
        self._positional = [p.name for p in self._parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._by_keyword = all(
            p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in self._parameters
        )
        # The parameters that are no part of a job, and why; filled in as `_arguments` is built.
        self._left_out: dict[str, str] = {}

    def check(self) -> None:
        """Raise now if the annotations can't be used."""
        _ = self._arguments, self._result

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any], limit: int = LARGEST) -> bytes:
        """A call's payload, of at most `limit` bytes."""
        values, shape = self._bind(args, kwargs), self._arguments
        if self._left_out:
            self._refuse_left_out(values)
        try:
            plain = survey(values.values(), limit)
            if plain and self._needs_no_check(values):
                payload = shape.dump_plain(values)
            else:
                payload = shape.encode(values, limit, plain=plain, partial=True)
        except TooLarge as excess:
            raise refusals.too_large(self._name, excess.size, limit) from None
        except Changed as change:
            raise refusals.changed(self._name, values, change.back) from None
        except ValidationError as error:
            if error.errors()[0]["type"] == "json_invalid" and not error.errors()[0]["loc"]:
                raise self._unreadable(values, error) from None
            raise self._misfit(error, shape.dump(values)) from None
        except refusals.ENCODING_ERRORS as error:
            raise refusals.unencodable(self._name, values, self._encode_some, error) from None
        if len(payload) > limit:
            raise refusals.too_large(self._name, len(payload), limit)
        return payload

    def validate(self, payload: bytes, given: Mapping[str, Any] | None = None) -> None:
        """Check arguments that were given as JSON data; `given` is what the payload was made of."""
        _ = self._arguments  # which fills in `_left_out`
        if self._left_out and isinstance(values := decode_data(payload), dict):
            self._refuse_left_out(values)
        back = self._load(payload)
        for name, value in (given or {}).items():
            if name in back and is_misread(value, back[name]):
                raise refusals.changed(self._name, {name: value}, back)

    def decode(self, payload: bytes) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values = self._load(payload)
        if self._by_keyword:
            return (), values
        self._refuse_left_out(values)  # `**kwargs` would have let them through
        return self._unbind(values)

    def decode_item(self, payload: bytes) -> Any:
        """One job's item, for a batch handler's list."""
        return self.decode(payload)[1][_ITEM]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The parameters' defaults as plain data. A payload holds only what the caller passed."""
        shape, defaults = self._arguments, {}
        for parameter in self._parameters:
            default = parameter.default
            if isinstance(default, FieldInfo) or parameter.name in self._left_out:
                continue
            if default is not Parameter.empty:
                with suppress(*refusals.ENCODING_ERRORS):  # such as a sentinel object
                    defaults.update(from_json(shape.dump({parameter.name: default})))
        return defaults

    def with_defaults(self, payload: bytes) -> dict[str, Any] | None:
        """The arguments as plain data, defaults included. None if they don't fit the task."""
        try:
            loaded = from_json(self._arguments.dump(self._load(payload)))
        except refusals.ENCODING_ERRORS:
            return None
        return {**self.defaults, **loaded}

    def encode_result(self, value: Any, limit: int = LARGEST) -> bytes:
        """A result's stored form, of at most `limit` bytes."""
        if value is None and self._none_fits:
            return b""
        shape = self._result
        try:
            plain = survey((value,), limit)
            if plain and fits(value, self._accepted_results):
                data = shape.dump_plain(value)
            else:
                data = shape.encode(value, limit, plain=plain)
            if len(data) > limit:
                raise TooLarge(len(data))
            return data
        except TooLarge as excess:
            raise InvalidResult(
                f"{self._name}(): the result takes at least {excess.size:,} bytes, over the limit "
                f"of {limit:,}; return a reference to the data, or raise App(max_payload=...)"
            ) from None
        except Changed as change:
            sent, back = refusals.first_change(value, change.back)
            same_type = type(sent) is type(back)
            advice = refusals.ROUND_TRIP_ADVICE if same_type else "annotate the return type"
            problem = f"would not come back from JSON unchanged; {advice}"
        except ValidationError as error:
            problem = f"doesn't fit the return annotation ({refusals.complaint(error)})"
        except refusals.ENCODING_ERRORS as error:
            problem = f"can't be encoded as JSON ({refusals.hide(first_line(error), value)})"
        raise InvalidResult(f"{self._name}(): the {type(value).__name__} it returned {problem}")

    def decode_result(self, data: bytes) -> Any:
        shape = self._result
        try:
            return shape.load(data) if data else None
        except ValidationError as error:
            problem = f"doesn't fit the return annotation ({refusals.complaint(error)})"
        except ValueError as error:
            problem = f"can't be loaded: {first_line(error)}"
        raise InvalidResult(f"{self._name}(): the stored result {problem}")

    def _load(self, payload: bytes) -> dict[str, Any]:
        shape = self._arguments
        try:
            return shape.load(payload)  # type: ignore[no-any-return]
        except ValidationError as error:
            raise self._misfit(error, payload) from None
        except ValueError as error:
            raise InvalidArguments(
                f"{self._name}(): the payload can't be loaded: {first_line(error)}"
            ) from None

    def _needs_no_check(self, values: dict[str, Any]) -> bool:
        """Whether plain arguments fit their annotations so simply that loading them is needless."""
        types, required = self._accepted_arguments
        for name, value in values.items():
            if name not in types or not fits(value, types[name]):
                return False
        return len(values) == len(types) or values.keys() >= required

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Arguments by name: `*rest` under its own name, and `**more` spread out."""
        if self._by_keyword:  # Signature.bind takes longer than the whole encoding
            values = dict(zip(self._positional, args, strict=False), **kwargs)
            if len(values) == len(args) + len(kwargs):
                return values
        try:
            values = dict(self._signature.bind_partial(*args, **kwargs).arguments)
        except TypeError as error:
            raise InvalidArguments(f"{self._name}(): {error}") from None
        if self._parameters and self._parameters[-1].kind is Parameter.VAR_KEYWORD:
            more = values.pop(self._parameters[-1].name, {})
            for name in more.keys() & {p.name for p in self._parameters[:-1]}:
                raise InvalidArguments(f"{self._name}(): '{name}' can't be passed by keyword")
            values.update(more)
        return values

    def _unbind(self, values: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leading = [p for p in self._parameters if p.kind <= Parameter.VAR_POSITIONAL]
        if not (leading and leading[-1].kind in VARIADIC and values.get(leading[-1].name)):
            # What follows a parameter that is left out goes by keyword, so that a decorator can
            # pass that parameter by keyword too.
            for index, parameter in enumerate(leading):
                if parameter.kind is not Parameter.POSITIONAL_ONLY and parameter.name not in values:
                    leading[index:] = [p for p in leading[index:] if p.kind in VARIADIC]
                    break
        args: list[Any] = []
        for parameter in leading:
            if parameter.kind is Parameter.VAR_POSITIONAL:
                args.extend(values.pop(parameter.name, ()))
            else:
                args.append(values.pop(parameter.name, parameter.default))
        return tuple(args), values

    def _refuse_left_out(self, names: Iterable[str]) -> None:
        for name in self._left_out.keys() & names:
            raise InvalidArguments(f"{self._name}(): argument '{name}' {self._left_out[name]}")

    @cached_property
    def _arguments(self) -> Shape:
        if self._batch:
            return self._shape(_record({_ITEM: batch_hints.item(self._declared)}), "its items have")
        for name in self._declared.dependencies:
            self._left_out[name] = (
                "is a dependency, which the worker supplies; leave it out, and pass any later "
                "arguments by keyword"
            )
        fields, rest = self._fields()
        try:
            return Shape(_record(fields, rest))
        except Exception:
            self._leave_out_what_cannot_travel()
        return self._shape(_record(*self._fields()), "its signature has")

    def _fields(self) -> tuple[dict[str, Any], Any]:
        """The types of the arguments by name, and that of any others, or None."""
        fields: dict[str, Any] = {}
        rest = None
        for parameter in self._parameters:
            if parameter.name in self._left_out:
                continue
            hint = self._declared.hint(parameter.name)
            if parameter.kind is Parameter.VAR_KEYWORD:
                if is_typeddict(keywords := _unpacked(hint)):
                    fields.update(self._keys_of(keywords))
                else:
                    rest = hint
                continue
            if parameter.kind is Parameter.VAR_POSITIONAL:
                hint = _unpacked(hint) or tuple[hint, ...]  # type: ignore[valid-type]
            required = parameter.default is Parameter.empty and parameter.kind not in VARIADIC
            fields[parameter.name] = hint if required else NotRequired[hint]
        return fields, rest

    def _leave_out_what_cannot_travel(self) -> None:
        for parameter in self._parameters:
            if parameter.name in self._left_out or parameter.kind in VARIADIC:
                continue
            try:
                Shape(_record({parameter.name: self._declared.hint(parameter.name)}))
            except PydanticSchemaGenerationError as error:
                problem = f"has a type that can't travel as JSON ({_reason(error)})"
                if parameter.default is Parameter.empty:
                    raise ConfigurationError(
                        f"{self._name}(): parameter '{parameter.name}' {problem}; pass an id or "
                        "plain data instead, or if a decorator or Depends() supplies it, give it "
                        "a default"
                    ) from None
                self._left_out[parameter.name] = f"{problem}; leave it to its default"
            except Exception:
                return  # a fault of another kind, which `_shape` reports

    def _keys_of(self, keywords: Any) -> dict[str, Any]:
        """The fields of the TypedDict in `**kwargs: Unpack[...]`."""
        fields = self._declared.hints_of(keywords)
        for key in keywords.__optional_keys__:
            if get_origin(fields[key]) not in (Required, NotRequired):
                fields[key] = NotRequired[fields[key]]
        return fields

    @cached_property
    def _accepted_arguments(self) -> tuple[dict[str, Accepted], set[str]]:
        """What each argument accepts unchecked, and the names of those that are required."""
        fields = {_ITEM: batch_hints.item(self._declared)} if self._batch else self._fields()[0]
        optional = {name for name, hint in fields.items() if get_origin(hint) is NotRequired}
        types = {
            name: accepted(get_args(hint)[0] if name in optional else hint)
            for name, hint in fields.items()
        }
        return types, fields.keys() - optional

    @cached_property
    def _result_hint(self) -> Any:
        hint = self._declared.hint("return")
        if get_origin(hint) in (Awaitable, Coroutine) and not is_async(self._function):
            hint = (Any, *get_args(hint))[-1]  # a worker awaits what a plain function returns
        if hint in (Never, NoReturn):
            return None
        return batch_hints.result(self._declared, hint) if self._batch else hint

    @cached_property
    def _result(self) -> Shape:
        return self._shape(self._result_hint, "its result has")

    @cached_property
    def _accepted_results(self) -> Accepted:
        return accepted(self._result_hint)

    @cached_property
    def _none_fits(self) -> bool:
        try:
            return self._result.load(b"null") is None
        except ValueError:
            return False

    def _shape(self, hint: Any, subject: str) -> Shape:
        try:
            return Shape(hint)
        except Exception as error:
            if getattr(error, "code", None) == "typed-dict-version":
                raise ConfigurationError(
                    f"{self._name}(): on Python 3.11 pydantic can't read a typing.TypedDict; "
                    "import TypedDict from typing_extensions instead"
                ) from None
            raise ConfigurationError(
                f"{self._name}(): {subject} a type that can't travel as JSON ({_reason(error)}); "
                "pass an id or plain data instead"
            ) from None

    def _encode_some(self, values: dict[str, Any]) -> None:
        """Each step of `encode` that can fail for one argument, whatever the others are."""
        survey(values.values(), LARGEST)
        from_json(self._arguments.dump(values))
        details.attach(b"", values)

    def _unreadable(self, values: dict[str, Any], error: ValidationError) -> InvalidArguments:
        """The reader has limits that the writer lacks, on nesting and on a number's digits."""
        reason = error.errors()[0]["msg"].removeprefix("Invalid JSON: ").split(" at ")[0]
        return refusals.unencodable(self._name, values, self._encode_some, ValueError(reason))

    def _misfit(self, error: ValidationError, payload: bytes) -> InvalidArguments:
        return refusals.misfit(self._name, error, self._arguments.schema, decode_data(payload))


def _record(fields: dict[str, Any], rest: Any = None) -> Any:
    others = {"closed": True} if rest is None else {"extra_items": rest}
    return TypedDict("Arguments", fields, **others)  # type: ignore[operator]


def _reason(error: Exception) -> str:
    return first_line(error).split(". ")[0]


def _unpacked(hint: Any) -> Any:
    """The X of `Unpack[X]` or `*X`; None for any other annotation."""
    if getattr(hint, "__unpacked__", False):  # Python 3.15 leaves `*tuple[...]` as it is
        return get_origin(hint)[get_args(hint)]
    # On Python 3.11, typing_extensions has an Unpack of its own.
    return get_args(hint)[0] if get_origin(hint) in (Unpack, typing_extensions.Unpack) else None
