# A storage server with many clients. `neap check` on this file prints every setting.
version: 1

# Loopback, so that starting it exposes nothing. To serve other machines, and for RDMA, put the
# address of the storage network's interface here, and name a key below.
listen: 127.0.0.1:18700

# Peers must then hold the same key. Make one with `openssl rand -hex 32`.
# security: {key_file: /etc/neap/cluster.key, encryption: required}

# RDMA where both ends have a device for the address, and otherwise TCP.
# With [verbs] alone, a missing device is an error.
transports: [verbs, tcp]

# With a second network, listen on its address too and name it here, so that clients can fail over.
# advertise: [198.51.100.1:0]

timeouts:
  # Delivery resumes on another path after little more than this. Clients need it too: the end that
  # connected is the one that moves.
  path: 400ms
  failback: 5s

memory:
  # A ceiling, not an allocation: memory is taken as load comes, and goes back when it ends.
  # At the ceiling, clients wait. With RDMA, `ulimit -l` has to allow what gets registered.
  budget: 256MiB

allocators:
  # Send queues and receive rings grow and shrink by this unit.
  pages: {plugin: hns-dca, unit_size: 256KiB}
  records: {plugin: mlx5-dbr}
  chunks: {plugin: mlx5-icm}

# Each receive is a header and separate pages, so a short message holds only those that it touches.
ring: {plugin: nsge, fragment_size: 16KiB}

metrics:
  # Remove the # below to serve /metrics to Prometheus.
  # listen: 127.0.0.1:9464
