"""Tests that use the Python package."""

def neap_python_test(name, src, data = []):
    """A file of unittest cases, run by the system's Python, which cannot load a sanitised library."""
    native.sh_test(
        name = name,
        srcs = ["//bindings/python:run_tests"],
        args = ["$(rootpath %s)" % src],
        data = data + [
            src,
            "//api:bundled_plugins",
            "//api:libneap.so.1",
            "//bindings/python",
        ],
        tags = ["no-sanitizer"],
    )
