// The texts and classes of the public status numbers.
#include "neap.h"

const char* neap_version(void) { return "0.2.0"; }

const char* neap_status_text(neap_status status) {
  switch (status) {
    case NEAP_OK:
      return "success";
    case NEAP_FLOW_FULL:
      return "too much is unacknowledged towards that port (limits.flow_window); wait for writable";
    case NEAP_PEER_FULL:
      return "too much is unacknowledged towards that peer (limits.peer_window); wait for writable";
    case NEAP_BUDGET_FULL:
      return "the memory budget is used up (memory.budget); release messages, and wait for "
             "writable";
    case NEAP_NO_MEMORY:
      return "the budget, a plugin or the system has no memory left; release messages and retry";
    case NEAP_ADDRESS_IN_USE:
      return "the address is in use; stop the program that has it, or choose another";
    case NEAP_NO_SUCH_PORT:
      return "no such port: the peer has not bound it; check the number, and what runs there";
    case NEAP_DRAINING:
      return "the peer or its port is draining, and takes no new messages; retry, or go elsewhere";
    case NEAP_DEADLINE:
      return "the deadline passed before the peer acknowledged the message, or answered the call";
    case NEAP_CANCELLED:
      return "the send or the call was cancelled";
    case NEAP_SYSTEM_ERROR:
      return "a system call failed; check the limits on descriptors and threads (ulimit -a)";
    case NEAP_NO_EVENT:
      return "nothing came within the timeout";
    case NEAP_NEEDS_RESTART:
      return "a key differs that a running node cannot change; restore it, or restart";
    case NEAP_WRONG_MODE:
      return "a node is either polled, or has a progress thread to receive from; see "
             "neap_node_start_thread()";
    case NEAP_UNREACHABLE:
      return "the peer is unreachable: the connection ended first; connect again";
    case NEAP_PEER_CLOSED:
      return "the peer closed the connection; connect again";
    case NEAP_PEER_RESTARTED:
      return "the peer has restarted; connect again";
    case NEAP_TIMED_OUT:
      return "the peer did not answer in time; check that it runs, and connect again";
    case NEAP_NO_SUCH_PEER:
      return "that connection has ended, or belongs to another node; connect again";
    case NEAP_INVALID_ARGUMENT:
      return "an argument is null or out of range, or a struct's `size` is not its sizeof; the "
             "node's log says which, unless the handle itself is null";
    case NEAP_TOO_LARGE:
      return "too large for this node or the peer's port; send fewer bytes or segments at a time, "
             "or "
             "raise limits.message_size on both";
    case NEAP_BAD_PROFILE:
      return "the profile is wrong; `neap check` shows where";
    case NEAP_BAD_PLUGIN:
      return "a plugin is missing or was built for another release; check plugin_path";
    case NEAP_NO_DEVICE:
      return "no transport in the profile works on this machine; add tcp to `transports`";
    case NEAP_LOCKED_MEMORY:
      return "too little memory may be locked for RDMA; raise RLIMIT_MEMLOCK (ulimit -l)";
    case NEAP_PORT_IN_USE:
      return "the port is bound already; choose another";
    case NEAP_BUDGET_TOO_SMALL:
      return "the budget does not cover the reserves; raise memory.budget, or lower "
             "limits.message_size";
    case NEAP_TOO_MANY_FLOWS:
      return "too many of that peer's ports are in use; raise limits.flows_per_peer on both";
    case NEAP_INCOMPATIBLE:
      return "the peer's cluster, wire version or limits do not go with this node's";
    case NEAP_CLOSED:
      return "this node has closed the connection, or is closing itself";
    case NEAP_NOT_FOUND:
      return "there is no such thing";
    case NEAP_NOT_BOUND:
      return "that port is not bound on this node; bind it first";
    case NEAP_INTERNAL:
      return "a fault inside Neap; please report it";
    case NEAP_BAD_COOKIE:
      return "the cookie is forged, used up or revoked, or does not cover that range or direction; "
             "ask the peer for a new one";
    case NEAP_NOT_ALLOWED:
      return "the peer or its port does not accept this node's key; check security.key_file";
    case NEAP_FORKED:
      return "the node belongs to the parent of this process; open a new one after fork()";
    case NEAP_SERVER_ERROR:
      return "the server answered the call with an error, which the payload describes";
    case NEAP_UNANSWERED:
      return "the server dropped the request without an answer; its reply may have been over the "
             "call's max_reply_size";
    default:
      return "an unknown status";
  }
}

// Each class has its own range of numbers.
neap_error_class neap_status_class(neap_status status) {
  if (status == NEAP_OK) return NEAP_CLASS_OK;
  if (status < NEAP_OK || status >= NEAP_INVALID_ARGUMENT) return NEAP_CLASS_PERMANENT;
  if (status >= NEAP_UNREACHABLE) return NEAP_CLASS_RECONNECT;
  return status >= NEAP_NO_MEMORY ? NEAP_CLASS_RETRY : NEAP_CLASS_WAIT;
}
