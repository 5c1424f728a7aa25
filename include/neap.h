/* Neap: reliable datagrams over RDMA, shared memory and TCP, within a hard memory budget.
 *
 * Threads: a node belongs to one thread at a time, its "owner". Each function says who may call.
 *   After neap_node_start_thread(), any thread may make the owner's calls.
 * Fork: a node belongs to the process that opened it. In a child, calls on it and its messages
 *   answer NEAP_FORKED, NULL or -1, or do nothing; but see neap_node_destroy(). Profiles stay good.
 * Growth: a struct that starts with `size` may gain fields at its end. Zero it, and set `size` to
 *   its sizeof; a zero field means the default.
 * Errors: a function with a `why` parameter stores there, unless that is NULL, a text with the
 *   cause and the fix, or NULL on success. Free it with neap_string_free(). Without a `why`, the
 *   text for a wrong argument goes to the node's log. */
#ifndef NEAP_H_
#define NEAP_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NEAP_API __attribute__((visibility("default")))

/* NOLINTBEGIN(modernize-*): this is C. */

/* ---- Errors ---------------------------------------------------------------------------------- */

/* The numbers never change. Treat one that you do not know by its class. */
typedef int32_t neap_status;
enum {
  NEAP_OK = 0,

  /* Wait: nothing was consumed, and a WRITABLE event follows unless PEER_DOWN comes first. */
  NEAP_FLOW_FULL = 1,   /* too much is unacknowledged towards that port */
  NEAP_PEER_FULL = 2,   /* too much is unacknowledged towards that peer */
  NEAP_BUDGET_FULL = 3, /* the node's memory budget is used up */

  /* Retry: the same call may succeed later. */
  NEAP_NO_MEMORY = 20,
  NEAP_ADDRESS_IN_USE = 21,
  NEAP_NO_SUCH_PORT = 22,
  NEAP_DRAINING = 23,
  NEAP_DEADLINE = 24,
  NEAP_CANCELLED = 25,
  NEAP_SYSTEM_ERROR = 26,
  NEAP_NO_EVENT = 27,

  /* Reconnect: the connection is over; neap_connect() makes a new one. */
  NEAP_UNREACHABLE = 40,
  NEAP_PEER_CLOSED = 41,
  NEAP_PEER_RESTARTED = 42,
  NEAP_TIMED_OUT = 43,
  NEAP_NO_SUCH_PEER = 44,

  /* Permanent: the call, the profile or the machine has to change. */
  NEAP_INVALID_ARGUMENT = 60,
  NEAP_TOO_LARGE = 61,
  NEAP_BAD_PROFILE = 62,
  NEAP_BAD_PLUGIN = 63,
  NEAP_NO_DEVICE = 64,
  NEAP_LOCKED_MEMORY = 65,
  NEAP_PORT_IN_USE = 66,
  NEAP_BUDGET_TOO_SMALL = 67,
  NEAP_TOO_MANY_FLOWS = 68,
  NEAP_INCOMPATIBLE = 69,
  NEAP_CLOSED = 70,
  NEAP_NOT_FOUND = 71,
  NEAP_NOT_BOUND = 72,
  NEAP_INTERNAL = 73,
  NEAP_BAD_COOKIE = 74,
  NEAP_NOT_ALLOWED = 75,
  NEAP_FORKED = 76,
  NEAP_WRONG_MODE = 77,
  NEAP_NEEDS_RESTART = 78,
  NEAP_SERVER_ERROR = 79,
  NEAP_UNANSWERED = 80
};

typedef int32_t neap_error_class;
enum {
  NEAP_CLASS_OK = 0,
  NEAP_CLASS_WAIT = 1,
  NEAP_CLASS_RETRY = 2,
  NEAP_CLASS_RECONNECT = 3,
  NEAP_CLASS_PERMANENT = 4
};

/* Any thread. The texts of the first two are static. */
NEAP_API const char* neap_version(void);
NEAP_API const char* neap_status_text(neap_status status);
NEAP_API neap_error_class neap_status_class(neap_status status);
NEAP_API void neap_string_free(char* text);

/* ---- Profiles -------------------------------------------------------------------------------- */

/* A checked configuration. It never changes, so any thread may use it until it is freed. */
typedef struct neap_profile neap_profile;

/* Reads the YAML file at `path`, or takes the built-in default if that is NULL, and then applies
 * `settings`, each "dotted.key=YAML value". Loads the plugins to check their options. Any thread.
 */
NEAP_API neap_status neap_profile_load(const char* path, const char* const* settings,
                                       size_t setting_count, neap_profile** profile, char** why);

/* Every setting in effect, as YAML that is itself a valid profile. The profile owns the text. */
NEAP_API const char* neap_profile_yaml(const neap_profile* profile);

enum { NEAP_LOG_INFO = 1, NEAP_LOG_WARNING = 2, NEAP_LOG_ERROR = 3 };

/* Checks the profile against this machine and this process's limits, and passes `report` a line for
 * each finding. It listens on the profile's addresses for a moment. Returns the cause of the first
 * finding that would stop a server. */
NEAP_API neap_status neap_profile_diagnose(const neap_profile* profile,
                                           void (*report)(void* context, int level,
                                                          const char* line),
                                           void* context);

/* Nodes that were opened from the profile do not need it any more. */
NEAP_API void neap_profile_free(neap_profile* profile);

/* ---- Metrics of several nodes ---------------------------------------------------------------- */

/* The metrics of every node that was opened with it in its options, told apart by the profile's
 * `name`. It and its nodes may be destroyed in any order, also during a scrape. Any thread; and a
 * child of fork() is answered as it is by a node. */
typedef struct neap_metrics neap_metrics;

/* Serves the profile's `metrics.listen`, from threads of its own. Without that, or if `profile` is
 * NULL, it serves nothing and starts no thread. */
NEAP_API neap_status neap_metrics_open(const neap_profile* profile, neap_metrics** metrics,
                                       char** why);

/* The address that serves /metrics, with its real port, or NULL. `metrics` owns the text. */
NEAP_API const char* neap_metrics_address(const neap_metrics* metrics);

/* The Prometheus text format, with each family once, to append to an endpoint's own. Free it with
 * neap_string_free(). */
NEAP_API neap_status neap_metrics_text(const neap_metrics* metrics, char** text);

/* Stops serving. The nodes carry on. */
NEAP_API void neap_metrics_destroy(neap_metrics* metrics);

/* ---- One address for several nodes ----------------------------------------------------------- */

/* Listens for every node that was opened with it in its options. It gives each new connection to
 * the next node in turn, and each later link of a connection to the node that has it. Any thread;
 * and a child of fork() is answered as it is by a node. */
typedef struct neap_group neap_group;

/* Starts to listen on the profile's `listen` addresses, from a thread of its own. Its nodes need
 * the same `transports`, and take its `advertise`. */
NEAP_API neap_status neap_group_open(const neap_profile* profile, neap_group** group, char** why);

/* It goes on listening until its last node is destroyed too. */
NEAP_API void neap_group_destroy(neap_group* group);

/* ---- Nodes ----------------------------------------------------------------------------------- */

typedef struct neap_node neap_node;

/* What a doorbell record is for. Other values come from the RDMA provider, which puts its driver
 * id in the high 32 bits. */
enum { NEAP_RECORD_CONNECTION_STATUS = 1 };

/* An answer of allocate_record: let the records plugin serve this request. */
#define NEAP_RECORD_USE_DEFAULT ((void*)-1)

/* Callbacks run on the owner, inside calls on the node, and must not call the node themselves. */
typedef struct neap_node_options {
  uint32_t size;
  void* context; /* passed to each callback */

  /* One line, valid during the call. Repeats are rate-limited. Without it nothing is logged. */
  void (*log)(void* context, int level, const char* line);

  /* Set both or neither. Answer with memory, NEAP_RECORD_USE_DEFAULT, or NULL for failure. The
   * memory lies outside the budget; Neap zeroes it, and returns it before the node is destroyed.
   * Shared memory's records are not asked for, since they have to lie in its file. */
  void* (*allocate_record)(void* context, size_t size, size_t alignment, uint64_t resource);
  void (*free_record)(void* context, void* record, uint64_t resource);

  /* The node joins these, and does not serve `metrics.listen` itself. Its `name` must differ from
   * those of the others. */
  neap_metrics* metrics;

  /* neap_node_listen() then takes a share of this group's peers, and ignores `listen`. */
  neap_group* group;
} neap_node_options;

/* The calling thread becomes the owner. `options` may be NULL. Nothing listens yet. */
NEAP_API neap_status neap_node_open(const neap_profile* profile, const neap_node_options* options,
                                    neap_node** node, char** why);

/* Starts to accept peers on the profile's `listen` addresses, and to serve `metrics.listen` (from
 * threads of its own) if that is set. Bind the ports first. Owner. */
NEAP_API neap_status neap_node_listen(neap_node* node, char** why);

/* The index-th listening address with its real port, or NULL. The node owns the text. Owner. */
NEAP_API const char* neap_node_address(const neap_node* node, size_t index);

/* Takes up another profile's budget, limits, timeouts, keys and shrink policy, with no loss. If any
 * other key differs, or the reserves would not fit, it fails and changes nothing. Owner. */
NEAP_API neap_status neap_node_reload(neap_node* node, const neap_profile* profile, char** why);

/* Loads a profile as neap_profile_load() does, and reloads it. If either step fails, one thing
 * still changes: a key that the profile no longer lists, or whose file is gone, is revoked. `why`
 * then says which keys are in force. A server should answer SIGHUP with this. Owner. */
NEAP_API neap_status neap_node_reload_file(neap_node* node, const char* path,
                                           const char* const* settings, size_t setting_count,
                                           char** why);

/* Gives the system back, at once, all memory that is not in use. Owner. */
NEAP_API neap_status neap_node_trim(neap_node* node);

/* Starts an orderly end: the node admits nothing more, flushes for up to `timeout_ns`, and says
 * goodbye to its peers. Keep polling: every outcome and PEER_DOWN comes, and then CLOSED. Within
 * that time, it first drains the ports that serve calls, and waits for their open requests and for
 * its own calls. Owner. */
NEAP_API void neap_node_close(neap_node* node, int64_t timeout_ns);

/* Frees the node at once. Without a completed close, outcomes are lost and peers see a dead node.
 * Kept messages stay valid. Owner. In a child of fork() it only closes the child's copies of the
 * node's sockets, which would keep its addresses taken. */
NEAP_API void neap_node_destroy(neap_node* node);

typedef struct neap_node_stats {
  uint32_t size;
  uint64_t memory_budget_bytes;
  uint64_t memory_bytes; /* really held now, in use or not */
  uint64_t memory_peak_bytes;
  uint64_t peers;
  uint64_t messages_sent;         /* accepted by neap_send() */
  uint64_t messages_acknowledged; /* of those, the ones known to be delivered */
  uint64_t messages_received;
  uint64_t messages_resent;
  uint64_t reconnects;
  uint64_t refusals;          /* times that a flow was turned away for lack of memory */
  uint64_t protocol_errors;   /* links closed because of what arrived on them */
  uint64_t unencrypted_links; /* that connections have used, those in shared memory included */
} neap_node_stats;

/* Any thread. The memory figures are those of the last poll. */
NEAP_API neap_status neap_node_get_stats(const neap_node* node, neap_node_stats* stats);

/* As neap_metrics_address(), where the node serves `metrics.listen` itself. Owner. */
NEAP_API const char* neap_node_metrics_address(const neap_node* node);

/* As neap_metrics_text(), for this node alone. Any thread, until destroy. */
NEAP_API neap_status neap_node_metrics_text(const neap_node* node, char** text);

/* ---- Ports ----------------------------------------------------------------------------------- */

enum {
  NEAP_PING_PORT = 0,    /* answers each message with its header and an empty payload */
  NEAP_MAX_PING = 1024,  /* the largest payload that the ping port takes */
  NEAP_MAX_HEADER = 256, /* bytes */
  NEAP_MAX_SEND_SEGMENTS = 65536
};

/* A message to the ping port with this header, without its NUL, is answered with the node's report
 * as JSON. The payload is empty if the sender may not have it; see security.info_keys. */
#define NEAP_INFO_HEADER "neap-info"

enum {
  /* What the port sends overtakes other traffic to the same peer, which still gets a share. */
  NEAP_PORT_URGENT = 1,
  /* Payloads of 4 KiB or more arrive in segments that start at a multiple of 4 KiB and, but for
   * the last, are multiples of it: fit for O_DIRECT. */
  NEAP_PORT_ALIGNED = 2,
  /* Payloads that a sender on this machine hands over stay in its memory, which is mapped read-only
   * here. That sender can still change them, even once they are kept, so it must be trusted. */
  NEAP_PORT_SHARED = 4,
  /* Either makes it a port for calls, which doubles its least reserve. The first gets requests, and
   * its `max_message_size` bounds its replies too. The second gets replies. Plain datagrams still
   * arrive. */
  NEAP_PORT_SERVES = 8,
  NEAP_PORT_CALLS = 16
};

typedef struct neap_port_options {
  uint32_t size;
  uint32_t flags;
  /* The largest payload to receive. Default and maximum: the profile's limits.message_size. */
  uint64_t max_message_size;
  /* Budget set aside for this port alone. Default and minimum: room for its largest message. */
  uint64_t reserve_bytes;
  /* The most memory that its queued and kept messages may hold. Default: a quarter of the budget.
   * It is never below the reserve. */
  uint64_t queue_limit_bytes;
  /* Names of keys in the profile's security.key_file. If there are any, messages from a peer that
   * proved another key fail as NEAP_NOT_ALLOWED. They are read during the call only. */
  const char* const* keys;
  size_t key_count;
  /* The most of that memory that one peer's messages may hold; the peer waits beyond it. A peer
   * that holds nothing may send one message of any size. Default: no limit. With one, every message
   * is copied. */
  uint64_t peer_limit_bytes;
} neap_port_options;

/* Binds `*port`, or a free port if that is 0, and stores its number. `options` may be NULL. Owner.
 */
NEAP_API neap_status neap_port_bind(neap_node* node, uint16_t* port,
                                    const neap_port_options* options, char** why);

/* Drops the messages queued on the port. Its kept messages and its sends carry on. Its services are
 * closed, and its open requests get no answer, so drain a port that serves calls first. Owner. */
NEAP_API neap_status neap_port_unbind(neap_node* node, uint16_t port);

/* A paused port queues its messages instead of reporting them, and so in time stops its senders.
 * It takes effect with the next poll. Owner. */
NEAP_API neap_status neap_port_pause(neap_node* node, uint16_t port, int paused);

/* New messages to a draining port fail as NEAP_DRAINING. It can still send. If it serves calls, its
 * clients finish those that it has, and take the rest to another address. Owner. */
NEAP_API neap_status neap_port_drain(neap_node* node, uint16_t port, int draining);

typedef struct neap_port_stats {
  uint32_t size;
  uint32_t congested;  /* nonzero while senders are held back until messages are released */
  uint64_t held_bytes; /* by queued, kept and partly received messages, in whole pages */
} neap_port_stats;

/* Owner. */
NEAP_API neap_status neap_port_get_stats(neap_node* node, uint16_t port, neap_port_stats* stats);

/* ---- Peers ----------------------------------------------------------------------------------- */

/* Names one connection of one node. It is never reused, and never 0. */
typedef uint64_t neap_peer;

/* Turns "name:port" into a numeric address; free it with neap_string_free(). Blocks. Any thread. */
NEAP_API neap_status neap_resolve(const char* name, char** address, char** why);

/* Starts a new connection to "192.0.2.1:18700" or "[fe80::1%eth0]:18700", without blocking. Sends
 * may be queued at once. PEER_UP follows, or PEER_DOWN if the peer stays absent. Owner. */
NEAP_API neap_status neap_connect(neap_node* node, const char* address, neap_peer* peer,
                                  char** why);

typedef struct neap_connect_options {
  uint32_t size;
  /* Connect in this role or not at all: by a key of this name, or by the node's certificate if it
   * gives that role. Default: the first of the profile's keys that the listener has too. */
  const char* role;
  /* The listener must show a certificate with this name or this role, on every link. */
  const char* expected_name;
} neap_connect_options;

/* As neap_connect(), to the first that answers of "store.example:18700" or of a list such as
 * "a.example:18700, 192.0.2.1:18700". Every address of a name is tried. Names are resolved on
 * threads of Neap's own, and again while dialling fails. `options` may be NULL. Owner. */
NEAP_API neap_status neap_connect_by_name(neap_node* node, const char* names,
                                          const neap_connect_options* options, neap_peer* peer,
                                          char** why);

/* Ends one connection as neap_node_close() ends all. PEER_DOWN follows. Owner. */
NEAP_API neap_status neap_peer_close(neap_node* node, neap_peer peer, int64_t timeout_ns);

/* Breaks the connection's current link, as a network fault would. Nothing is lost. Owner. */
NEAP_API neap_status neap_peer_reset_link(neap_node* node, neap_peer peer);

/* As neap_port_pause(), for one peer at one port, while the others go on. The pause ends with the
 * connection, whose last messages are then reported. Owner. */
NEAP_API neap_status neap_port_pause_peer(neap_node* node, uint16_t port, neap_peer peer,
                                          int paused);

typedef struct neap_peer_info {
  uint32_t size;
  uint32_t linked;    /* nonzero while a link is up */
  char address[64];   /* of the latest link: the one dialled, or that the peer came from */
  char transport[16]; /* of the latest link: "shm", "verbs" or "tcp"; empty before the first */
  char name[64];      /* as the peer declares it; printable ASCII */
  uint64_t reconnects;
  char key[64]; /* its role: this node's name for the key that it proved, or its certificate's */
  uint64_t encrypted; /* nonzero if its link is; shared memory does not count */
} neap_peer_info;

/* Works until the poll after the one that reported PEER_DOWN. Owner. */
NEAP_API neap_status neap_peer_get_info(const neap_node* node, neap_peer peer,
                                        neap_peer_info* info);

/* ---- Sending --------------------------------------------------------------------------------- */

/* Laid out as struct iovec. */
typedef struct neap_segment {
  const void* data;
  size_t size;
} neap_segment;

enum {
  /* Report NEAP_DELIVERED too. The other outcomes are always reported. */
  NEAP_SEND_REPORT = 1,
  /* Do not copy the payload: its bytes must stay as they are until the outcome, which is then
   * always reported. The header and the list of segments are still copied. */
  NEAP_SEND_BORROW = 2,
  /* With a progress thread: sleep while the send would block, until the deadline if there is one.
   */
  NEAP_SEND_WAIT = 4,
  /* The payload is one segment at the start of a buffer from neap_buffer_allocate_for(). With
   * NEAP_OK the buffer is the node's, and must not be touched or released. Otherwise it stays
   * yours. */
  NEAP_SEND_HAND_OVER = 8
};

typedef struct neap_send_options {
  uint32_t size;
  uint32_t flags;
  uint64_t tag;        /* comes back in the outcome */
  int64_t deadline_ns; /* a moment on CLOCK_MONOTONIC, not a duration; give up then */
  const void* header;  /* arrives contiguous, apart from the payload */
  size_t header_size;
} neap_send_options;

/* Queues one datagram. It leaves with the next poll or flush if the receiver has given credit for
 * it, and otherwise in the poll that brings the credit. NEAP_OK means that it will have exactly one
 * outcome; an error means none. `options` may be NULL. Owner. */
NEAP_API neap_status neap_send(neap_node* node, uint16_t port, neap_peer peer, uint16_t remote_port,
                               const neap_segment* payload, size_t segment_count,
                               const neap_send_options* options);

/* Gives up every send, read and write from `port` to `peer` with this tag. Their outcomes come
 * without waiting for the peer. NEAP_NOT_FOUND if all have one already. Owner. */
NEAP_API neap_status neap_cancel(neap_node* node, uint16_t port, neap_peer peer, uint64_t tag);

/* Transmits what is queued, leaving the current batch valid. Call it before blocking outside of
 * Neap: most acks wait for the next poll, and their senders may be waiting for them. Owner. */
NEAP_API void neap_flush(neap_node* node);

/* ---- Buffers --------------------------------------------------------------------------------- */

/* Any memory can be borrowed, exposed, read into or written from. That of a buffer is quicker on
 * RDMA, because the adapter keeps it registered. Where too little memory may be locked, it is
 * copied instead. */

/* Takes a buffer, aligned to 4 KiB, from the chunks plugin. Its bytes are not cleared. It counts
 * against the budget, but never against a reserve, and goes with the node. Owner. */
NEAP_API neap_status neap_buffer_allocate(neap_node* node, size_t size, void** data);

/* Takes a buffer to fill and send to `peer` with NEAP_SEND_HAND_OVER, of up to limits.message_size.
 * Where that peer is on shared memory, it can read the buffer at any time, and a port with
 * NEAP_PORT_SHARED gets it without a copy. Otherwise it is as above, but only for sending. Owner.
 */
NEAP_API neap_status neap_buffer_allocate_for(neap_node* node, neap_peer peer, size_t size,
                                              void** data);

/* Makes a buffer of the application's own memory, which lies outside the budget. It must be
 * writable, overlap no other buffer, and stay mapped until it is released. Owner. */
NEAP_API neap_status neap_buffer_register(neap_node* node, void* data, size_t size);

/* Frees or unregisters the buffer that starts at `data`, and revokes what is exposed of it. Every
 * send, read and write that uses it must have had its outcome. Owner. */
NEAP_API neap_status neap_buffer_release(neap_node* node, void* data);

/* ---- One-sided reads and writes -------------------------------------------------------------- */

/* Opens one range to one peer. Opaque: copy it into a datagram as it is. */
typedef struct neap_cookie {
  unsigned char bytes[32];
} neap_cookie;

enum {
  NEAP_EXPOSE_READ = 1,
  NEAP_EXPOSE_WRITE = 2,
  /* The first valid operation uses the cookie up. The range is revoked when that is over, which is
   * before its attached datagram arrives. */
  NEAP_EXPOSE_ONCE = 4
};

/* Lets `peer` read or write these bytes, over whatever links, until they are revoked or the
 * connection ends. They must stay mapped until then. No event tells of an access. Bytes that change
 * while the peer reads them arrive torn, and may cost a reconnect. Owner. */
NEAP_API neap_status neap_expose(neap_node* node, neap_peer peer, void* data, size_t size,
                                 uint32_t flags, neap_cookie* cookie);

/* When this returns, no peer can touch the range through this cookie. It does not wait for the
 * peer. NEAP_NOT_FOUND says that this was so already. Owner. */
NEAP_API neap_status neap_revoke(neap_node* node, neap_peer peer, const neap_cookie* cookie);

enum { NEAP_MAX_TRANSFER = 1 << 30 /* bytes */ };

/* Bytes to read into. Laid out as struct iovec. */
typedef struct neap_mutable_segment {
  void* data;
  size_t size;
} neap_mutable_segment;

enum {
  /* Send the datagram in the options. It takes its place among the port's sends now, and leaves
   * once the data is in place, or never. */
  NEAP_TRANSFER_ATTACH = 1
};

typedef struct neap_transfer_options {
  uint32_t size;
  uint32_t flags;
  uint64_t tag;
  int64_t deadline_ns;

  /* The attached datagram, which is copied. */
  uint16_t remote_port;
  const void* header;
  size_t header_size;
  const neap_segment* payload;
  size_t segment_count;
} neap_transfer_options;

/* Reads into, or writes from, the segments at `offset` in the range that the peer has exposed. They
 * hold 1 to NEAP_MAX_TRANSFER bytes, and are the node's until the outcome; their list is copied.
 * Operations that are under way together take effect in any order. `options` may be NULL. Owner.
 *
 * NEAP_OK means that exactly one outcome is reported on `port`:
 *   NEAP_DELIVERED  the data is in place, and the attached datagram is queued on its port;
 *   NEAP_FAILED     the destination is untouched, and the datagram is not delivered;
 *   NEAP_UNKNOWN    the destination is undefined. If the datagram arrives, the data is in place.
 * NEAP_BAD_COOKIE is the cause if the cookie is forged, used up or revoked, or does not cover the
 * range or the direction. */
NEAP_API neap_status neap_read(neap_node* node, uint16_t port, neap_peer peer,
                               const neap_cookie* cookie, uint64_t offset,
                               const neap_mutable_segment* into, size_t segment_count,
                               const neap_transfer_options* options);
NEAP_API neap_status neap_write(neap_node* node, uint16_t port, neap_peer peer,
                                const neap_cookie* cookie, uint64_t offset,
                                const neap_segment* from, size_t segment_count,
                                const neap_transfer_options* options);

/* ---- Events ---------------------------------------------------------------------------------- */

/* Ignore types that you do not know. */
enum {
  NEAP_EVENT_MESSAGE = 1,   /* peer, port, remote_port, header, payload */
  NEAP_EVENT_OUTCOME = 2,   /* peer, port, remote_port, tag, outcome, cause */
  NEAP_EVENT_WRITABLE = 3,  /* peer, port, remote_port */
  NEAP_EVENT_PEER_UP = 4,   /* peer; before its first message */
  NEAP_EVENT_PEER_DOWN = 5, /* peer, cause, and in `header` a C string with details; its last */
  NEAP_EVENT_CLOSED = 6,    /* the node's last */
  /* peer, and in `header` a C string with details. The connection has changed its path or its
   * transport. Nothing is lost, and nothing need be done. */
  NEAP_EVENT_PEER_MOVED = 7,
  NEAP_EVENT_REQUEST = 8, /* peer, port, header, payload; see neap_reply() */
  NEAP_EVENT_REPLY = 9    /* the end of a call; see neap_call() */
};

enum {
  NEAP_DELIVERED = 1, /* queued on the peer's port */
  NEAP_FAILED = 2,    /* certainly not delivered */
  NEAP_UNKNOWN = 3    /* may have arrived or still arrive, but never after a later message */
};

typedef struct neap_event {
  uint16_t type;
  uint16_t outcome;
  neap_status cause;
  neap_peer peer;
  uint16_t port; /* on this node */
  uint16_t remote_port;
  uint32_t header_size;
  const void* header; /* not aligned, and nor is the payload without NEAP_PORT_ALIGNED */
  const neap_segment* payload;
  uint32_t segment_count;
  uint32_t payload_size;
  uint64_t tag;
  void* internal; /* Neap's own */
} neap_event;

/* The node owns the events and all that they point to, until its next poll. */
typedef struct neap_batch {
  const void* events;
  size_t count;
  size_t event_size; /* events may grow, so index them with neap_batch_event() */
} neap_batch;

static inline const neap_event* neap_batch_event(const neap_batch* batch, size_t index) {
  return (const neap_event*)((const char*)batch->events + index * batch->event_size);
}

/* Sends, receives and runs timers. Returns once there are events, on a wake or a signal, or after
 * `timeout_ns` (0: do not wait; negative: no limit). A node that is not polled looks dead. Owner.
 */
NEAP_API neap_status neap_poll(neap_node* node, int64_t timeout_ns, neap_batch* batch);

/* A descriptor for the application's own event loop: readable whenever a poll has work to do.
 * A poll that leaves work makes a new edge, so with edge-triggered epoll poll once or more for
 * each. The node owns it; do not read it. -1 if the process is out of descriptors. Owner. */
NEAP_API int neap_node_fd(neap_node* node);

/* Makes the current or the next poll return. Any thread, or a signal handler, until destroy. */
NEAP_API void neap_node_wake(neap_node* node);

/* Keeps a message, a request or a server's reply of the current batch beyond the next poll. The
 * bytes may move, so use `*kept` from now on. It counts against its port. Admission has set its
 * memory aside: this fails only if a plugin or the system refuses memory within the budget, or for
 * a second keep. Owner. */
NEAP_API neap_status neap_message_keep(neap_node* node, const neap_event* message,
                                       const neap_event** kept);

/* For a kept message, or any event from neap_receive(). Any thread, also after the node is
 * destroyed. */
NEAP_API void neap_message_release(const neap_event* kept);

/* ---- A progress thread ----------------------------------------------------------------------- */

/* Hands the polling to a thread of Neap's own, which takes no signals and ends with the node. From
 * then on any thread may make the owner's calls, which share one lock; callbacks run under it, on
 * any of those threads. neap_poll(), neap_node_fd() and neap_message_keep() no longer work.
 * Events about peers go to `peer_port`, or nowhere if that is 0. While too many of them are
 * unread, new peers are refused. Owner. */
NEAP_API neap_status neap_node_start_thread(neap_node* node, uint16_t peer_port);

/* Takes the port's next event, such as a message, a request, an outcome or WRITABLE. Release it
 * with neap_message_release(). Until then a message counts against the port, and while they are
 * unread the others count against sending; unbinding the port drops them all. NEAP_NO_EVENT after
 * `timeout_ns` (0: do not wait; negative: no limit). NEAP_CLOSED once the node has closed and the
 * port has nothing left. Port 0 has no events, and so waits for just that. Any thread; every call
 * must have returned before the node is destroyed. */
NEAP_API neap_status neap_receive(neap_node* node, uint16_t port, int64_t timeout_ns,
                                  const neap_event** event);

/* ---- Calling --------------------------------------------------------------------------------- */

/* These name a service and a call of one node, and are never 0. */
typedef uint64_t neap_service;
typedef uint64_t neap_call_id;

/* Names the port `remote_port` at any of `names`, which are as for neap_connect_by_name(). `port`
 * must be bound with NEAP_PORT_CALLS, and may have many services. A service connects when a call
 * needs it, and moves on to the next address when its server drains, dies or has been out of reach
 * for timeouts.path. Its connections cause no events. `options` may be NULL. Owner. */
NEAP_API neap_status neap_service_open(neap_node* node, uint16_t port, const char* names,
                                       uint16_t remote_port, const neap_connect_options* options,
                                       neap_service* service, char** why);

/* Cancels its calls, and ends its connections. Owner. */
NEAP_API neap_status neap_service_close(neap_node* node, neap_service service);

enum {
  NEAP_MAX_CALL_HEADER = 192, /* bytes, of a request or a reply */
  NEAP_MAX_ERROR = 1024       /* the payload of an error is cut to this */
};

enum {
  /* It does no harm twice, so it is made again even if it may have run. */
  NEAP_CALL_REPEATABLE = 1,
  /* Do not copy the payload: its bytes must stay as they are until the call ends. */
  NEAP_CALL_BORROW = 2,
  /* The server may read, or write, the bytes of `bulk`. */
  NEAP_CALL_BULK_READ = 4,
  NEAP_CALL_BULK_WRITE = 8,
  /* End when no address has answered for timeouts.connect, and do not wait for the deadline. */
  NEAP_CALL_FAIL_FAST = 16
};

typedef struct neap_call_options {
  uint32_t size;
  uint32_t flags;
  uint64_t tag;        /* comes back in the REPLY event */
  int64_t deadline_ns; /* a moment on CLOCK_MONOTONIC. Default: in 30 s */
  const void* header;
  size_t header_size;
  /* The largest payload that the reply may have. The server sets that much aside before it starts,
   * so a smaller value lets more calls run at once. Default: 64 KiB, or the port's limit if less.
   */
  uint64_t max_reply_size;
  /* Exposed to the server, which gets the cookie, until the call ends. */
  neap_mutable_segment bulk;
  /* For a server that keeps state for each connection: make the call on this one, from an earlier
   * REPLY of the service, or not at all. */
  neap_peer peer;
} neap_call_options;

/* Starts a call, which waits here until the service can take it. NEAP_NO_MEMORY says that the
 * port's calls fill a quarter of the budget, or what is left of it. `options` and `call` may be
 * NULL. Owner.
 *
 * NEAP_OK means that exactly one REPLY event comes on the service's port, with the tag, the peer if
 * there was one, and an outcome:
 *   NEAP_DELIVERED  the server had it. The cause is NEAP_OK for its reply and NEAP_SERVER_ERROR for
 *                   its error, each with header and payload, or NEAP_UNANSWERED if it dropped it;
 *   NEAP_FAILED     it certainly did not run;
 *   NEAP_UNKNOWN    it may have run, or may still.
 * The last two have a cause, and in `header` a C string with details. A call that certainly did not
 * run is tried again until its deadline, unless the cause would only come again. */
NEAP_API neap_status neap_call(neap_node* node, neap_service service, const neap_segment* payload,
                               size_t segment_count, const neap_call_options* options,
                               neap_call_id* call);

/* With a progress thread: makes a call, and sleeps until it ends. Release its event, which has no
 * tag, with neap_message_release(). Any thread, as for neap_receive(). */
NEAP_API neap_status neap_call_and_wait(neap_node* node, neap_service service,
                                        const neap_segment* payload, size_t segment_count,
                                        const neap_call_options* options, const neap_event** reply);

/* Its REPLY comes without waiting for the server. NEAP_NOT_FOUND if its end is settled. Owner. */
NEAP_API neap_status neap_call_cancel(neap_node* node, neap_call_id call);

/* ---- Serving --------------------------------------------------------------------------------- */

/* Answer a REQUEST before the next poll, or keep it with neap_message_keep(). One that is kept, or
 * that came from neap_receive(), may be used on any thread, also after the node is destroyed, and
 * these calls then take no lock of the node's. Otherwise they are the owner's. A request that goes
 * without an answer, at the next poll or when it is released, ends its call as NEAP_UNANSWERED. */

enum {
  NEAP_REPLY_ERROR = 1, /* the payload says what went wrong */
  /* As for a send. A borrowed reply has an OUTCOME on the request's port. */
  NEAP_REPLY_BORROW = 2,
  NEAP_REPLY_HAND_OVER = 8
};

typedef struct neap_reply_options {
  uint32_t size;
  uint32_t flags;
  uint64_t tag; /* for that outcome. On a port that serves calls, UINT64_MAX is Neap's own */
  const void* header;
  size_t header_size;
} neap_reply_options;

/* Never has to wait, since the reply has room. NEAP_TOO_LARGE if it is over `max_reply_size`, and
 * NEAP_NOT_FOUND if the request has its answer. After an error nothing has changed. A reply whose
 * caller has gone is accepted, and dropped. `options` may be NULL. */
NEAP_API neap_status neap_reply(const neap_event* request, const neap_segment* payload,
                                size_t segment_count, const neap_reply_options* options);

typedef struct neap_request_info {
  uint32_t size;
  uint32_t abandoned; /* nonzero once the call is cancelled, late, or without its connection */
  int64_t
      deadline_ns; /* the caller's, on this machine's CLOCK_MONOTONIC. It errs on the late side */
  uint64_t max_reply_size;
  /* Unless the size is 0: for neap_read() or neap_write(), with the request's port and peer. */
  uint64_t bulk_size;
  neap_cookie bulk;
} neap_request_info;

NEAP_API neap_status neap_request_get_info(const neap_event* request, neap_request_info* info);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif /* NEAP_H_ */
