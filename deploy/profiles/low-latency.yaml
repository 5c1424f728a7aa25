# For small messages that must not wait, at the cost of memory. Most of the gain comes from polling
# without sleeping, which is the program's choice: `--spin` for the commands.
# `neap check` on this file prints every setting.
version: 1

listen: 127.0.0.1:18700
transports: [shm, verbs, tcp]

# Memory stays once it is taken, so that no message waits for the system to supply pages. It still
# goes back when the budget is short, or when the program asks. A shared-memory link keeps its
# larger rings too, if its peer's profile is the same and no other link waits for one.
allocators:
  pages: {plugin: hns-dca, shrink: off, idle_time: 1m}
  records: {plugin: mlx5-dbr, shrink: off}
  chunks: {plugin: mlx5-icm, shrink: off}

limits:
  # Less can queue ahead of a message.
  flow_window: 512KiB

verbs:
  # A burst after a pause finds its receives posted. These pin about 1.3 MiB.
  min_receives: 64
