"""Counts the instructions that a warp executes, by following one thread through sm_90 assembly.

Only the integer arithmetic that steers it is carried out, and all other results are unknown. Global
memory reads as ones, so every row is scored. A branch on an unknown value raises, unless it only
skips the call of a division's slow path.
"""

import functools
import operator
import re
import struct
import subprocess

import triton

_WORD = 2**32
_FIRST_PARAMETER = 0x210
_COMPARISONS = {x: getattr(operator, x.lower()) for x in ("LT", "LE", "GT", "GE", "EQ", "NE")}
_JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


class _UnknownError(Exception):
    pass


def executed(binary, cubin, arguments, program, programs):
    """For thread 0 of this `program`. `binary` was compiled for the `arguments`, by name."""
    code, thread = _disassembly(cubin), _Thread(_parameters(binary, arguments), program, programs)
    address = count = 0
    while True:
        guard, name, flags, operands = code[address]
        address, count = address + 16, count + 1
        if name in ("BRA", "EXIT", "CALL", "RET"):
            try:
                taken = all(map(thread.read, [guard, *filter(_is_predicate, operands)]))
            except _UnknownError:
                skipped = range(address, int(operands[-1], 16), 16) if name == "BRA" else ()
                if not (taken := len(skipped) < 16 and any(code[x][1] == "CALL" for x in skipped)):
                    raise
            if taken and name == "EXIT":
                return count
            if taken:
                address = thread.read(operands[0].split()[0] if name == "RET" else operands[-1])
        else:
            thread.execute(guard, name, flags, operands)


@functools.cache
def _disassembly(cubin):
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = {}
    for at, guard, name, rest in re.findall(r"/\*(\w{4,})\*/ +(?:@(\S+) )?([\w.]+)([^;]*);", text):
        name, *flags = name.split(".")
        operands = [x.strip().replace(".reuse", "") for x in rest.split(",") if x.strip()]
        code[int(at, 16)] = guard or "PT", name.removeprefix("U"), flags, operands
    return code


def _parameters(binary, arguments):
    """The words of constant memory that hold them, by address."""

    def pack(kind, value):
        if isinstance(kind, tuple):
            for pair in zip(kind, value, strict=True):
                pack(*pair)
        elif kind != "constexpr":
            pointer = kind.startswith("*")
            form = "Q" if pointer else {"i32": "i", "i64": "q", "fp32": "f"}[kind]
            data.extend(bytes(-len(data) % struct.calcsize(form)))
            data.extend(struct.pack(form, value.data_ptr() if pointer else value))

    data = bytearray()
    for name, kind in binary.src.signature.items():
        pack(kind, arguments[name])
    return {_FIRST_PARAMETER + 4 * i: x for i, (x,) in enumerate(struct.iter_unpack("I", data))}


def _is_predicate(operand):
    return re.fullmatch(r"!?U?P[\dT]", operand)


def _signed(word):
    return (word + _WORD // 2) % _WORD - _WORD // 2


def _float(word):
    return struct.unpack("f", struct.pack("I", word))[0]


def _bits(number):
    return struct.unpack("I", struct.pack("f", number))[0]


def _following(operand):
    """The register or constant with the upper half of a 64-bit value."""
    if "c[" in operand:
        return re.sub(r"(\w+)\]$", lambda x: f"{int(x[1], 16) + 4:#x}]", operand)
    return re.sub(r"R(\d+)", lambda x: f"R{int(x[1]) + 1}", operand)


def _table(entries, a, b, c, bits):
    places = ((a >> i & 1) * 4 + (b >> i & 1) * 2 + (c >> i & 1) for i in range(bits))
    return sum((entries >> place & 1) << i for i, place in enumerate(places))


class _Thread:
    def __init__(self, parameters, program, programs):
        self._values = {f"c[0x0][{at:#x}]": word for at, word in parameters.items()}
        self._values |= {"c[0x0][0xc]": programs, "SR_CTAID.X": program, "SR_TID.X": 0}

    def read(self, operand):
        if operand[0] in "!~-":
            value = self.read(operand[1:])
            # A negation is a complement plus one, which matters to a carry.
            return {"!": 1 - value, "~": _WORD - 1 - value, "-": _WORD - value}[operand[0]]
        if operand.startswith("0x"):
            return int(operand, 16)
        if operand in ("RZ", "URZ", "SRZ", "PT", "UPT"):
            return int(operand.endswith("PT"))
        if (value := self._values.get(operand)) is None:
            raise _UnknownError(operand)
        return value

    def execute(self, guard, name, flags, operands):
        if name in ("STG", "STS", "STL", "LDGSTS", "BSSY", "BSYNC", "BAR", "WARPSYNC", "DEPBAR"):
            return
        count = 2 if name in ("LOP3", "SHFL") and _is_predicate(operands[0]) else 1
        while count < min(len(operands), 2 + (name == "IADD3")) and _is_predicate(operands[count]):
            count += 1
        outputs, inputs = operands[:count], operands[count:]
        if {"64", "128", "WIDE"} & {*flags} or name == "CS2R":
            outputs.insert(1, _following(outputs[0]))
        if name == "R2P":
            outputs = [f"P{i}" for i in range(7) if self.read(inputs[1]) >> i & 1]
        try:
            if not self.read(guard):
                return
            results = [x % _WORD for x in self._results(name, flags, inputs, len(outputs))]
        except _UnknownError:
            results = []
        self._values |= dict(zip(outputs, results + [None] * len(outputs), strict=False))

    def _results(self, name, flags, inputs, count):
        if name == "LDG":
            return [1, 0]
        if name in ("LDC", "CS2R"):
            return (
                [self.read(inputs[0]), self.read(_following(inputs[0]))]
                if count > 1
                else [self.read(inputs[0])]
            )
        if name == "P2R":
            mask = self.read(inputs[2])
            bits = sum(self.read(f"P{i}") << i for i in range(7) if mask >> i & 1)
            return [self.read(inputs[1]) & ~mask | bits]
        if name == "SEL":
            return [self.read(inputs[1 - self.read(inputs[2])])]
        x, number = [*map(self.read, inputs)], (lambda x: x % _WORD) if "U32" in flags else _signed
        if name in ("MOV", "S2R", "S2UR", "R2UR"):
            return x[:1]
        if name in ("IADD3", "VIADD"):
            return [sum(x), min(1, sum(x) // _WORD), sum(x) // _WORD // 2]
        if name == "IMAD":
            if {"WIDE", "HI"} & {*flags}:
                total = (
                    number(x[0]) * number(x[1]) + x[2] + self.read(_following(inputs[2])) * _WORD
                )
                return [total, total // _WORD] if "WIDE" in flags else [total // _WORD]
            return [x[0] * x[1] + sum(x[2:])]
        if name == "LEA":
            if "SX32" in flags:
                x.insert(2, _signed(x[0]) // _WORD)
            shifted = ((x[2] * _WORD + x[0]) << x[3]) // _WORD if "HI" in flags else x[0] << x[2]
            total = shifted % _WORD + x[1] + sum(x[4:])
            return [total, total // _WORD]
        if name == "SHF":
            both = (_signed(x[2]) if {"S32", "S64"} & {*flags} else x[2]) * _WORD + x[0]
            both = both << x[1] if "L" in flags else both >> x[1]
            return [both // _WORD if "HI" in flags else both]
        if name == "LOP3":
            result = _table(x[3], *x[:3], 32)
            return [int(result != 0), result][-count:]
        if name == "PLOP3":
            return [_table(x[3], *x[:3], 1)]
        if name == "ISETP":
            a, b = number(x[0]), number(x[1])
            holds = x[3] if "EX" in flags and a == b else _COMPARISONS[flags[0]](a, b)
            return [_JOINS[next(x for x in flags if x in _JOINS)](int(holds), x[2])]
        if name == "FSETP":
            holds = _COMPARISONS.get(flags[0][:2], operator.ne)(_float(x[0]), _float(x[1]))
            return [_JOINS[flags[-1]](int(holds), x[2])]
        if name in ("VIMNMX", "VIADDMNMX"):
            return [(min if x[-1] else max)(number(sum(x[:-2])), number(x[-2]))]
        if name == "IABS":
            return [abs(_signed(x[0]))]
        # These three start a division.
        if name == "I2F" and "U64" not in flags:
            return [_bits(number(x[0]))]
        if (name, flags) == ("MUFU", ["RCP"]):
            return [_bits(1 / _float(x[0]))]
        if name == "F2I":
            return [int(_float(x[0]))]
        return []
