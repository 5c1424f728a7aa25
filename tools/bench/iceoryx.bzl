"""The system's iceoryx, for the benchmark alone. It has no file for pkg-config."""

def _iceoryx_impl(ctx):
    root = ctx.path("/usr/include/iceoryx")
    versions = root.readdir() if root.exists else []
    if len(versions) != 1:
        fail("{} must hold one version of iceoryx; run `make setup`, which installs it".format(root))
    ctx.symlink(versions[0].get_child("iceoryx_binding_c"), "include/iceoryx_binding_c")
    ctx.file("BUILD.bazel", """cc_library(
    name = "iceoryx",
    hdrs = glob(["include/**/*.h"]),
    includes = ["include"],
    linkopts = ["-liceoryx_binding_c"],
    visibility = ["//visibility:public"],
)
""")

iceoryx_repository = repository_rule(implementation = _iceoryx_impl, local = True)
