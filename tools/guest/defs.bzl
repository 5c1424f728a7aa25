"""Tests that need a real RDMA stack."""

def neap_guest_test(name, script, args = [], data = []):
    """A test whose script calls tools/guest/run. `--test_tag_filters=-guest` leaves these out.

    Args:
      name: the test to define.
      script: an executable that runs on the host, at the root of the runfiles.
      args: its arguments, in which $(rootpath) is expanded.
      data: what it and the guests need.
    """
    native.sh_test(
        name = name,
        srcs = ["//tools/guest:as_test"],
        args = ["$(rootpath {})".format(script)] + args,
        data = data + [script, "//tools/guest"],
        env_inherit = ["CI", "NEAP_GUEST_ACCEL", "NEAP_GUEST_CACHE"],
        # The result depends on the machine, so a skip must never be cached as a pass.
        tags = ["cpu:2", "external", "guest"],
        # Emulation on a busy machine is slow.
        timeout = "long",
    )
