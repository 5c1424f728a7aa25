"""The rules that every Neap target is built with."""

_COPTS = [
    "-Wall",
    "-Wextra",
    "-Wshadow",
    "-Werror",
    # Designated initialisers leave fields at zero on purpose.
    "-Wno-missing-field-initializers",
    "-fvisibility=hidden",
    # Merged loads of fields that were just stored one by one stall the data path.
    "-fno-tree-slp-vectorize",
]

def _as_one_unit(name, srcs, testonly):
    """Has a target's C++ sources compiled as one translation unit.

    Most of the time goes into parsing system headers, so this makes building and linting several
    times faster. It also lets the compiler inline across the files of the data path. The price is
    that the file-local names of one target must differ.

    Returns:
      The new `srcs`, and the dependencies that they need.
    """
    sources = [src for src in srcs if src.endswith(".cc")]
    if len(sources) < 2:
        return srcs, []

    # GCC's warning takes an included file for a header, and Clang does not know it.
    lines = ['#pragma GCC diagnostic ignored "-Wsubobject-linkage"  // NOLINT'] + [
        '#include "{}/{}"  // NOLINT(*-include)'.format(native.package_name(), src)
        for src in sources
    ]
    native.genrule(
        name = name + "_unit",
        outs = [name + "_unit.cc"],
        cmd = "echo '{}' >$@".format("\n".join(lines)),
    )
    native.cc_library(name = name + "_sources", testonly = testonly, textual_hdrs = sources)
    others = [src for src in srcs if src not in sources]
    return others + [name + "_unit.cc"], [name + "_sources"]

def neap_library(name, srcs = [], copts = [], **kwargs):
    srcs, sources = _as_one_unit(name, srcs, kwargs.get("testonly"))
    native.cc_library(
        name = name,
        srcs = srcs,
        copts = _COPTS + copts,
        implementation_deps = sources,
        linkstatic = True,
        **kwargs
    )

def neap_binary(name, srcs = [], deps = [], copts = [], **kwargs):
    srcs, sources = _as_one_unit(name, srcs, kwargs.get("testonly"))
    native.cc_binary(name = name, srcs = srcs, copts = _COPTS + copts, deps = deps + sources, **kwargs)

def neap_test(name, srcs = [], deps = [], copts = [], size = "small", **kwargs):
    """A GoogleTest binary. Its own code is not optimised, which halves the time to compile it."""
    srcs, sources = _as_one_unit(name, srcs, testonly = True)
    native.cc_test(
        name = name,
        srcs = srcs,
        copts = _COPTS + ["-O0", "-U_FORTIFY_SOURCE"] + copts,
        deps = deps + sources + ["@sys_gtest"],
        size = size,
        **kwargs
    )

def neap_fuzzer(name, runs, max_length, dictionary = None, seeds = [], linkopts = [], **kwargs):
    """A libFuzzer program, for --config=fuzz. As a test it makes a short run with a fixed seed.

    Args:
      name: the cc_test, which //:fuzzers has to list.
      runs: how many inputs the test tries.
      max_length: of an input, in bytes.
      dictionary: a file of words to put into inputs.
      seeds: files to start from.
      linkopts: added to the linker's.
      **kwargs: passed to the cc_test.
    """
    args = ["-seed=1", "-runs=%d" % runs, "-max_len=%d" % max_length, "-len_control=0", "-timeout=60"]
    if dictionary:
        args.append("-dict=$(rootpath %s)" % dictionary)
    if seeds:
        args.append("-seed_inputs=" + ",".join(["$(rootpath %s)" % seed for seed in seeds]))
    native.cc_test(
        name = name,
        args = args,
        copts = _COPTS,
        data = seeds + ([dictionary] if dictionary else []),
        linkopts = linkopts + ["-fsanitize=fuzzer"],
        size = "medium",
        tags = ["manual"],
        visibility = ["//:__pkg__"],
        **kwargs
    )

def neap_proto_library(name, src, **kwargs):
    """C++ for one .proto file, from the system's protoc so that it matches libprotobuf.

    Args:
      name: the cc_library to define.
      src: the .proto file, in this package.
      **kwargs: passed to the cc_library.
    """
    stem = src.removesuffix(".proto")
    root = native.package_name().count("/") + 1
    native.genrule(
        name = name + "_generate",
        srcs = [src],
        outs = [stem + ".pb.cc", stem + ".pb.h"],
        cmd = "protoc -I$$(dirname $<){up} --cpp_out=$(RULEDIR){up} $$(dirname $<){up}/{path}".format(
            path = native.package_name() + "/" + src,
            up = "/.." * root,
        ),
    )
    native.cc_library(
        name = name,
        srcs = [stem + ".pb.cc"],
        hdrs = [stem + ".pb.h"],
        copts = ["-fvisibility=hidden"],
        linkstatic = True,
        deps = ["@sys_protobuf"],
        **kwargs
    )
