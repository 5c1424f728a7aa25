// What a block of code in the manual may use without declaring it. Add to it as the manual needs.
#ifndef NEAP_TOOLS_MANUAL_PRELUDE_H_
#define NEAP_TOOLS_MANUAL_PRELUDE_H_

#include <sys/epoll.h>

#include "neap_plugin.h"

#ifdef __cplusplus

#include <iostream>
#include <thread>

#include "neap_calls.hpp"

extern neap::Profile profile;
extern neap::Node node;
extern neap::Port port;
extern neap::Peer peer;
extern neap::Status status;
extern neap::Bytes bytes;

#else

#include <stdio.h>

#include "neap.h"

extern neap_profile* profile;
extern neap_node* node;
extern uint16_t port;
extern neap_peer peer;
extern neap_status status;
extern char* why;

#endif

#endif  // NEAP_TOOLS_MANUAL_PRELUDE_H_
