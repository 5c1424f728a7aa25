"""Neap's dependencies: system packages, found through pkg-config."""

def _pkg_config(ctx, flag):
    result = ctx.execute(["pkg-config", flag] + ctx.attr.modules)
    if result.return_code != 0:
        fail("pkg-config cannot find {}; run `make setup`, which installs it.\n{}".format(
            ", ".join(ctx.attr.modules),
            result.stderr,
        ))
    return [word for word in result.stdout.strip().split(" ") if word]

def _system_library_impl(ctx):
    ctx.file("BUILD.bazel", """cc_library(
    name = {name},
    defines = {defines},
    linkopts = {linkopts},
    visibility = ["//visibility:public"],
)
""".format(
        name = repr(ctx.attr.target),
        defines = [flag[2:] for flag in _pkg_config(ctx, "--cflags") if flag.startswith("-D")],
        # The flag acts only on the libraries that follow it, and pkg-config names far too many.
        linkopts = ["-Wl,--push-state,--as-needed"] + _pkg_config(ctx, "--libs") + ["-Wl,--pop-state"],
    ))

_system_library = repository_rule(
    implementation = _system_library_impl,
    attrs = {
        "modules": attr.string_list(mandatory = True),
        # In a module, `name` is not what was given.
        "target": attr.string(mandatory = True),
    },
    environ = ["PKG_CONFIG_PATH"],
    local = True,
)

_LIBRARIES = {
    "absl": ["absl_btree", "absl_flat_hash_map", "absl_statusor", "absl_str_format", "absl_strings"],
    "cli11": ["CLI11"],
    "crypto": ["libssl", "libcrypto"],
    "fabric": ["libfabric"],
    "gcrypt": ["libgcrypt"],
    "grpc": ["grpc++"],
    "gtest": ["gmock_main"],
    "isal": ["libisal"],
    "prometheus": ["prometheus-cpp-pull"],
    "protobuf": ["protobuf"],
    # Neap loads these two at run time. The label is of the first release.
    "rdma": ["librdmacm", "libibverbs"],
    "yaml": ["yaml-cpp"],
    "zeromq": ["libzmq"],
}

def neap_dependencies():
    """Defines @sys_absl, @sys_protobuf and so on. Each is looked up only when a target needs it."""
    for name, modules in _LIBRARIES.items():
        _system_library(name = "sys_" + name, target = "sys_" + name, modules = modules)

def _system_libraries_impl(_ctx):
    neap_dependencies()

system_libraries = module_extension(
    implementation = _system_libraries_impl,
    doc = "neap_dependencies(), for MODULE.bazel.",
)

def _offline_rules_impl(ctx):
    def forward(rules):
        return "".join(["def {0}(**kwargs):\n    native.{0}(**kwargs)\n".format(r) for r in rules])

    for package in ["", "cc/", "python/"]:
        ctx.file(package + "BUILD.bazel")
    ctx.file("cc/defs.bzl", forward(
        ["cc_binary", "cc_library", "cc_test", "cc_toolchain", "cc_toolchain_suite"],
    ))
    ctx.file("python/defs.bzl", forward(["py_binary", "py_library", "py_runtime", "py_test"]))
    ctx.file("bzl_library.bzl", "def bzl_library(name, **kwargs):\n    native.filegroup(name = name)\n")

_offline_rules = repository_rule(implementation = _offline_rules_impl)

def offline_rules():
    """Stands in for the rule sets that Bazel downloads even when only native rules are used."""
    for name in ["bazel_skylib", "rules_cc", "rules_python"]:
        _offline_rules(name = name)
