"""Reads a 3.11 Frontend's pickles as plain data. Nothing that they name is imported or called.

`pickle.Unpickler` with a list of classes would run nothing either, but a few bytes can make it take all
memory or hash for ever. Here the work is bounded by the number of opcodes, and only text is hashed.
"""

import pickletools
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

MAX_OPCODES = 5000  # A credential takes about 60.

_CLASSES = {
    f"glideinwms.lib.credentials.{module}.{name}"
    for module, names in {
        "credentials": "CredentialPurpose CredentialType CredentialPairType",
        "dynamic": "DynamicCredential",
        "parameters": "ParameterName ParameterType StringParameter IntegerParameter ExpressionParameter",
        "rsa": "RSAPublicKey RSAPrivateKey RSAKeyPair",
        "text": "TextCredential UsernamePassword",
        "tokens": "Token SciToken IdToken",
        "x509": "X509Cert X509Pair",
    }.items()
    for name in names.split()
}
_LITERALS = {
    *("NONE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"),
}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class BadPickle(ValueError):
    """The message contains none of the pickle's values."""


@dataclass(slots=True, eq=False, repr=False)
class PickledObject:
    """Represents an object of one of the allowed classes."""

    kind: str  # The class's name.
    arguments: list[Any] = field(default_factory=list)  # An enum's value.
    state: dict[str, Any] = field(default_factory=dict)


def load(data: bytes) -> Any:
    """Tuples come back as lists."""
    machine = _Machine()
    try:
        for opcode, argument, _ in islice(pickletools.genops(data), MAX_OPCODES):
            if opcode.name == "STOP":
                return machine.stack.pop()
            machine.step(opcode.name, argument)
    except BadPickle:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise BadPickle("it is damaged") from None
    raise BadPickle(f"it has more than {MAX_OPCODES} opcodes")


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME":
                pass
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case _ if opcode in _TUPLES:
                stack.append(self._take(_TUPLES[opcode]))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode == "NEWTRUE")
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if opcode == "EMPTY_LIST" else {})
            case "MARK":
                self._marks.append(len(stack))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "APPEND" | "APPENDS":
                items = self._take(1 if opcode == "APPEND" else len(stack) - self._marks.pop())
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if opcode == "SETITEM" else len(stack) - self._marks.pop())
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                name = ".".join(self._take(2) if argument is None else argument.split())
                if name not in _CLASSES:
                    raise BadPickle(f"it names {name[:80]!r}, which is not a class of credentials")
                stack.append(PickledObject(name.rpartition(".")[2]))
            case "REDUCE" | "NEWOBJ":
                of_class, arguments = self._take(2)
                stack.append(PickledObject(of_class.kind, arguments))
            case "BUILD":
                (state,) = self._take(1)
                stack[-1].state = state
            case _:
                raise BadPickle(f"it has the opcode {opcode}, which no credential needs")

    def _take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]
