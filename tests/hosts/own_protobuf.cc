// A program that uses protobuf itself, before, while and after it uses Neap.
#include <google/protobuf/descriptor.pb.h>

#include "neap.h"

namespace {

// Neap's own schema extends this file, which is where two copies of protobuf would meet.
bool ProtobufWorks() {
  google::protobuf::FileDescriptorProto sent;
  google::protobuf::FileDescriptorProto received;
  google::protobuf::FileDescriptorProto::descriptor()->file()->CopyTo(&sent);
  return received.ParseFromString(sent.SerializeAsString()) &&
         received.name() == "google/protobuf/descriptor.proto";
}

// A handshake makes and reads Neap's messages.
bool NeapWorks() {
  const char* setting = "listen=127.0.0.1:0";
  neap_profile* profile = nullptr;
  neap_node* node = nullptr;
  neap_peer peer = 0;
  if (neap_profile_load(nullptr, &setting, 1, &profile, nullptr) != NEAP_OK ||
      neap_node_open(profile, nullptr, &node, nullptr) != NEAP_OK ||
      neap_node_listen(node, nullptr) != NEAP_OK ||
      neap_connect(node, neap_node_address(node, 0), &peer, nullptr) != NEAP_OK) {
    return false;
  }
  neap_batch batch{};
  while (batch.count == 0 && ProtobufWorks()) neap_poll(node, 1'000'000, &batch);
  const bool up = batch.count != 0 && neap_batch_event(&batch, 0)->type == NEAP_EVENT_PEER_UP;
  neap_node_destroy(node);
  neap_profile_free(profile);
  return up;
}

}  // namespace

int main() { return ProtobufWorks() && NeapWorks() && ProtobufWorks() ? 0 : 1; }
