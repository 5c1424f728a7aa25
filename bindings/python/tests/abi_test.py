"""Has the compiler compare the package's view of the ABI with neap.h."""

import ctypes
import re
import subprocess
import unittest
from pathlib import Path

from neap import Status, _abi

PRELUDE = """
#include <array>
#include <type_traits>
#include "neap.h"

// The size, negated for a signed number; 0 for void, and 100 for any pointer.
template <typename T> constexpr int Kind() {
  if constexpr (std::is_void_v<T>) return 0;
  else if (std::is_pointer_v<T>) return 100;
  else return std::is_signed_v<T> ? -int{sizeof(T)} : int{sizeof(T)};
}
template <typename R, typename... P> constexpr auto Kinds(R (*)(P...)) {
  return std::array{Kind<R>(), Kind<P>()...};
}
"""


def kind(ctype):
    if ctype is None:
        return 0
    if issubclass(ctype, (ctypes.c_void_p, ctypes.c_char_p, ctypes._Pointer)):
        return 100
    signed = issubclass(ctype, ctypes._SimpleCData) and ctype(-1).value < 0
    return -ctypes.sizeof(ctype) if signed else ctypes.sizeof(ctype)


def claims():
    for name, value in vars(_abi).items():
        if name.isupper() and isinstance(value, int):
            yield f"NEAP_{name} == {value}"
        elif isinstance(value, type) and hasattr(value, "_fields_"):
            struct = "neap" + re.sub("[A-Z]", r"_\g<0>", name).lower()
            yield f"sizeof({struct}) == {ctypes.sizeof(value)}"
            for field, ctype in value._fields_:
                yield f"offsetof({struct}, {field}) == {getattr(value, field).offset}"
                yield f"Kind<decltype({struct}::{field})>() == {kind(ctype)}"
    for name, types in _abi.FUNCTIONS.items():
        yield f"Kinds({name}) == std::array{{{', '.join(str(kind(each)) for each in types)}}}"


class AbiTest(unittest.TestCase):
    def test_structs_constants_and_functions_match(self):
        checks = [f"static_assert({claim});" for claim in claims()]
        self.assertIn("static_assert(offsetof(neap_call_options, tag) == 8);", checks)
        result = subprocess.run(
            ["g++", "-std=c++20", "-fsyntax-only", "-Iinclude", "-xc++", "-"],
            input="\n".join([PRELUDE, *checks]),
            capture_output=True,
            text=True,
        )
        self.assertEqual(result.returncode, 0, result.stderr)

    def test_every_status_is_named(self):
        block = re.search(r"NEAP_OK = 0.*?};", Path("include/neap.h").read_text(), re.DOTALL)[0]
        declared = {name: int(value) for name, value in re.findall(r"NEAP_(\w+) = (\d+)", block)}
        self.assertEqual({status.name: status.value for status in Status}, declared)

    def test_a_status_of_a_later_release_keeps_its_number(self):
        self.assertEqual(Status(999), 999)
