"""The UCX that `run` has installed. Only the benchmark's programs for UCX look it up."""

def _ucx_impl(ctx):
    prefix = ctx.os.environ.get("NEAP_UCX")
    if not prefix:
        fail("NEAP_UCX names no UCX; run `make bench`, which installs one")
    for part in ["ucp", "ucs", "uct"]:
        ctx.symlink(prefix + "/include/" + part, "include/" + part)
    ctx.file("BUILD.bazel", """cc_library(
    name = "ucx",
    hdrs = glob(["include/**"]),
    includes = ["include"],
    linkopts = {},
    visibility = ["//visibility:public"],
)
""".format([prefix + "/lib/libucp.so", prefix + "/lib/libucs.so", "-Wl,-rpath," + prefix + "/lib"]))

ucx_repository = repository_rule(implementation = _ucx_impl, environ = ["NEAP_UCX"], local = True)
