"""`Depends`: values that are made for each attempt, passed to its handler, and closed after it."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Hashable,
    Iterator,
    Mapping,
)
from concurrent.futures import Executor
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncContextDecorator,
    AsyncExitStack,
    ContextDecorator,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter
from itertools import chain
from types import AsyncGeneratorType, GeneratorType
from typing import Any, TypeVar, get_origin, overload

from pydantic.fields import FieldInfo

from asyncqueue.api.bridges import Exit, enter_in_thread, enter_on_loop
from asyncqueue.api.context import CURRENT
from asyncqueue.api.side_threads import SideThread
from asyncqueue.client import blocking
from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks, signatures
from asyncqueue.values.signatures import Dependency, Signature

T = TypeVar("T")
Function = Callable[..., Any]
Overrides = Mapping[Function, Function]

_MANAGERS = (AbstractContextManager, AbstractAsyncContextManager)
# Context managers that are nothing else, such as contextlib's and Django's `atomic()`.
_DECORATORS = (ContextDecorator, AsyncContextDecorator)
_REMEMBERED = 4096


@overload
def Depends(source: Callable[..., AbstractAsyncContextManager[T]], /) -> T: ...
@overload
def Depends(source: Callable[..., AbstractContextManager[T]], /) -> T: ...
@overload
def Depends(source: Callable[..., AsyncIterator[T]], /) -> T: ...
@overload
def Depends(source: Callable[..., Iterator[T]], /) -> T: ...
@overload
def Depends(source: Callable[..., Awaitable[T]], /) -> T: ...
@overload
def Depends(source: Callable[..., T], /) -> T: ...
@overload
def Depends(source: AbstractAsyncContextManager[T], /) -> T: ...
@overload
def Depends(source: AbstractContextManager[T], /) -> T: ...
def Depends(source: Any, /) -> Any:
    """A parameter that the worker supplies: `db: AsyncSession = Depends(get_session)`.

    `source` is a function, a generator or a context manager, plain or async, and may have
    dependencies of its own. It is made once for each attempt, sees the handler's exception, and is
    closed before the outcome is stored.
    """
    # What a @contextmanager function returns can be entered only once.
    single_use = isinstance(source, _DECORATORS) and hasattr(source, "gen")
    if single_use or not (callable(source) or isinstance(source, _MANAGERS)):
        raise ConfigurationError(
            f"Depends() takes a function, got {checks.brief(source)}; "
            "write Depends(get_session), without calling it"
        )
    return Dependency(source)


@dataclass(eq=False, slots=True)
class _Provider:
    """How one dependency is made."""

    function: Function
    is_async: bool
    enters: bool
    """Whether a context manager that the function returns is entered, whatever its type."""
    wanted: Any
    """The type that the parameter asks for."""
    needs: dict[str, _Provider] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)

    def start(self, made: Mapping[_Provider, Any]) -> tuple[Any, bool]:
        """Call the function. Returns a value, or a context manager and True."""
        needs = self.needs and {name: made[provider] for name, provider in self.needs.items()}
        value = self.function(**self.defaults, **needs)
        if type(value) is GeneratorType:
            return _managed(value), True
        if type(value) is AsyncGeneratorType:
            return _async_managed(value), True
        if inspect.iscoroutine(value):
            return _awaited(value), True
        return value, isinstance(value, _MANAGERS) and (self.enters or self._is_a_wrapper(value))

    def open_plain(self, made: Mapping[_Provider, Any], exits: list[Exit]) -> tuple[Any, bool]:
        """`start`, and enter a plain context manager. An async one is left to the caller."""
        value, is_manager = self.start(made)
        if is_manager and isinstance(value, AbstractContextManager):
            entered = value.__enter__()
            exits.append(value.__exit__)
            return entered, False
        return value, is_manager

    @asynccontextmanager
    async def open_async(self, made: Mapping[_Provider, Any]) -> AsyncIterator[Any]:
        value, is_manager = self.start(made)
        async with value if is_manager else nullcontext(value) as entered:
            yield entered

    def _is_a_wrapper(self, value: Any) -> bool:
        """A client that a function returns is a context manager too, and may be shared by other
        jobs. So a returned object is entered only if it isn't itself what was asked for."""
        if isinstance(value, _DECORATORS):
            return True
        with suppress(TypeError):  # Any, a protocol, or a generic type
            return not isinstance(value, self.wanted)
        return False


@contextmanager
def _managed(generator: Generator[T, Any, Any]) -> Generator[T]:
    return generator


@asynccontextmanager
def _async_managed(generator: AsyncGenerator[T, Any]) -> AsyncGenerator[T]:
    return generator


@asynccontextmanager
async def _awaited(coroutine: Awaitable[T]) -> AsyncIterator[T]:
    yield await coroutine


# A dependency that rolls back and doesn't raise again must not turn a failure into a success, so
# what `__exit__` and `__aexit__` return is dropped.
def _exit(exit: Exit, *exc_info: Any) -> None:
    exit(*exc_info)


async def _aexit(manager: AbstractAsyncContextManager[Any], *exc_info: Any) -> None:
    await manager.__aexit__(*exc_info)


class Injector:
    """Calls one function with its dependencies."""

    def __init__(self, signature: Signature, function: Function, overrides: Overrides) -> None:
        self._function = function
        self._parameters = signature.parameters
        self._name = signature.name
        self._overrides = overrides
        self._shared: dict[Hashable, _Provider] = {}
        self._needs = self._providers(signature, ())
        self._order = _in_order(self._needs)
        self.is_async = signatures.is_async(function)
        self.wraps_async = any(map(inspect.iscoroutinefunction, signatures.layers(function)))

    def call(
        self, loop: asyncio.AbstractEventLoop | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call from a thread. Async dependencies run on `loop`, or the process's background one."""
        missing = self._missing(args, kwargs)
        made: dict[_Provider, Any] = {}
        with ExitStack() as stack:
            for provider in self._order if missing is self._needs else _in_order(missing):
                if provider.is_async:
                    value, is_manager = provider.open_async(made), True
                else:
                    exits: list[Exit] = []
                    value, is_manager = provider.open_plain(made, exits)
                    for exit in exits:
                        stack.push(partial(_exit, exit))
                if is_manager:
                    value = enter_on_loop(stack, loop or blocking.background_loop(), value)
                made[provider] = value
            result = self._bound(args, kwargs, missing, made)()
            if inspect.iscoroutine(result):
                result = enter_on_loop(stack, loop or blocking.background_loop(), _awaited(result))
            if (job := CURRENT.get(None)) and job.interruption:
                # A thread can't be cancelled, but its attempt has been, so nothing may commit.
                stack.__exit__(asyncio.CancelledError, asyncio.CancelledError(), None)
            return result

    async def call_async(
        self, thread: Executor | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call on the loop. Plain dependencies may block, so they run in `thread`, or a new one."""
        missing = self._missing(args, kwargs)
        made: dict[_Provider, Any] = {}
        async with AsyncExitStack() as stack:
            for provider in self._order if missing is self._needs else _in_order(missing):
                if provider.is_async:
                    value, is_manager = provider.start(made)
                else:
                    thread = thread or stack.enter_context(SideThread())
                    opening = partial(provider.open_plain, made)
                    value, is_manager = await enter_in_thread(stack, thread, opening)
                made[provider] = await value.__aenter__() if is_manager else value
                if is_manager:
                    stack.push_async_exit(partial(_aexit, value))
            call = self._bound(args, kwargs, missing, made)
            if self.is_async:
                return await call()
            thread = thread or stack.enter_context(SideThread())
            result = await enter_in_thread(stack, thread, lambda _: call())
            return await result if inspect.iscoroutine(result) else result

    def _missing(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, _Provider]:
        """The dependencies that the caller hasn't passed."""
        if not args and kwargs.keys().isdisjoint(self._needs):
            return self._needs
        passed = set(kwargs)
        for parameter, value in zip(self._parameters, args, strict=False):
            if parameter.kind <= Parameter.POSITIONAL_OR_KEYWORD and value is not parameter.default:
                passed.add(parameter.name)
        return {name: provider for name, provider in self._needs.items() if name not in passed}

    def _bound(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        missing: dict[str, _Provider],
        made: dict[_Provider, Any],
    ) -> Callable[[], Any]:
        values = {name: made[provider] for name, provider in missing.items()}
        positional = list(args)
        for index, parameter in enumerate(self._parameters):
            if parameter.kind is Parameter.POSITIONAL_ONLY and index == len(positional):
                positional.append(parameter.default)
            if parameter.kind > Parameter.POSITIONAL_OR_KEYWORD or index == len(positional):
                break
            positional[index] = values.pop(parameter.name, positional[index])
        return partial(self._function, *positional, **kwargs, **values)

    def _providers(self, signature: Signature, path: tuple[Any, ...]) -> dict[str, _Provider]:
        providers = {}
        for name, dependency in signature.dependencies.items():
            source = dependency.source
            key: Any = source if isinstance(source, Hashable) else id(source)
            if key in path:
                raise ConfigurationError(f"{self._name}(): {dependency!r} depends on itself")
            provider = self._shared.get(key) if dependency.shared else None
            if provider is None:
                # A test's stand-in needn't have the parameter's type.
                wanted = Any if key in self._overrides else signature.plain_hint(name)
                provider = self._provider(self._overrides.get(key, source), wanted, (*path, key))
                self._shared.setdefault(key, provider)
            providers[name] = provider
        return providers

    def _provider(self, source: Any, wanted: Any, path: tuple[Any, ...]) -> _Provider:
        if not callable(source) or isinstance(source, _DECORATORS):
            is_async = isinstance(source, AbstractAsyncContextManager)
            return _Provider(lambda: source, is_async, True, wanted)
        named = signatures.named(source)
        is_class = isinstance(getattr(source, "func", source), type)
        # The outermost function decides, except that @asynccontextmanager's wrapper is plain.
        is_async = (
            issubclass(named, AbstractAsyncContextManager)
            if is_class
            else signatures.is_async(source)
            or any(map(inspect.isasyncgenfunction, signatures.layers(source)))
        )
        provider = _Provider(source, is_async, is_class, wanted)
        try:
            signature = Signature(named.__name__, source)
        except ValueError:  # a built-in that doesn't tell its signature
            return provider
        returned = signature.plain_hint("return")
        provider.enters |= (get_origin(returned) or returned) in _MANAGERS
        provider.needs = self._providers(signature, path)
        provider.defaults = self._defaults(signature)
        return provider

    def _defaults(self, signature: Signature) -> dict[str, Any]:
        """The values behind FastAPI's `Header(None)` and the like. A job has no request."""
        required, defaults = signature.required(), {}
        for parameter in signature.parameters:
            if isinstance(parameter.default, FieldInfo):
                if parameter.default.is_required():
                    required.append(parameter.name)
                else:
                    defaults[parameter.name] = parameter.default.get_default(
                        call_default_factory=True, validated_data={}
                    )
        for name in required:
            raise ConfigurationError(
                f"{self._name}(): its dependency {signature.name}() needs '{name}', which a job "
                "can't supply; give that parameter a default, or a Depends() of its own"
            )
        return defaults


def _in_order(needs: dict[str, _Provider]) -> list[_Provider]:
    """Each provider once, after those that it needs."""
    chains = ([*_in_order(provider.needs), provider] for provider in needs.values())
    return list(dict.fromkeys(chain.from_iterable(chains)))


# By id, since a callable object needn't be hashable. Holding the function keeps its id its own.
_injectors: dict[int, tuple[Function, Injector | None]] = {}


def injector_for(function: Function, overrides: Overrides) -> Injector | None:
    """None for a function without dependencies. Raises if one of them can't be made."""
    known = _injectors.get(id(function))
    if known is not None and (known[1] is None or not overrides):
        return known[1]
    signature = Signature(signatures.label(function), function)
    injector = Injector(signature, function, overrides) if signature.dependencies else None
    if injector is None or not overrides:
        if len(_injectors) >= _REMEMBERED:
            _injectors.clear()
        _injectors[id(function)] = function, injector
    return injector


def inject(function: Function, overrides: Overrides) -> Function:
    """`function` for a direct call: it is given the dependencies that its caller leaves out."""
    injector = injector_for(function, overrides)
    if injector is None:
        return function

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await injector.call_async(None, args, kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        return injector.call(None, args, kwargs)  # the caller may be blocking the running loop

    return call_async if injector.wraps_async else call
