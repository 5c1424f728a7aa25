"""How a plugin is built."""

load("//tools/build:defs.bzl", "neap_binary")

BUNDLED_PLUGINS = [
    "//allocators/hns_dca:hns-dca.so",
    "//allocators/mlx5_dbr:mlx5-dbr.so",
    "//allocators/mlx5_icm:mlx5-icm.so",
    "//plugins/rings/contiguous:contiguous.so",
    "//plugins/rings/nsge:nsge.so",
]

def neap_plugin(name, deps = [], **kwargs):
    """A shared object that exports only its entry, and needs no symbol from the host.

    Args:
      name: the plugin's name in a profile, followed by ".so".
      deps: what it needs besides the ABI header.
      **kwargs: passed to the cc_binary.
    """
    neap_binary(
        name = name,
        additional_linker_inputs = ["//plugins:exports.lds"],
        linkopts = [
            "-Wl,--version-script=$(location //plugins:exports.lds)",
        ] + select({
            # Clang leaves the sanitisers' runtime to the program.
            "//tools/build:fuzzing": [],
            "//conditions:default": ["-Wl,-z,defs"],
        }),
        linkshared = True,
        deps = deps + ["//include:plugin"],
        **kwargs
    )
