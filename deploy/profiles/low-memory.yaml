# For an agent or a small machine, where memory counts for more than speed.
# `neap check` on this file prints every setting.
version: 1

listen: 127.0.0.1:18700

# An idle peer costs least on TCP. Shared memory keeps rings for each, and RDMA pins receives.
transports: [tcp]

memory:
  budget: 16MiB

limits:
  # Sending and each port reserve this much, so it decides how small the budget can be.
  message_size: 1MiB
  flow_window: 512KiB
  peer_window: 1MiB

# Pools grow by small steps, and shrink soon. A load that swings pays for that with page faults.
allocators:
  pages: {plugin: hns-dca, unit_size: 64KiB, idle_time: 100ms, hysteresis: 200ms}
  records: {plugin: mlx5-dbr, hysteresis: 200ms}
  chunks: {plugin: mlx5-icm, region_size: 256KiB, hysteresis: 200ms}
