workspace(name = "neap")

load("//tools/bench:iceoryx.bzl", "iceoryx_repository")
load("//tools/bench:ucx.bzl", "ucx_repository")
load("//tools/build:repositories.bzl", "neap_dependencies", "offline_rules")

offline_rules()

neap_dependencies()

iceoryx_repository(name = "iceoryx")

ucx_repository(name = "ucx")
