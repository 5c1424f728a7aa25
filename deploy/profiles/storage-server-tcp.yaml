# A storage server on a network without RDMA. `neap check` on this file prints every setting.
extends: storage-server.yaml

transports: [tcp]

limits:
  # TCP's round trips are longer, so more has to be on its way to fill a fast link.
  flow_window: 8MiB
  peer_window: 32MiB

# Nothing is pinned, so larger receives cost little, and pack more messages into a frame.
ring: {fragment_size: 64KiB}
