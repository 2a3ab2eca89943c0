// The maps. They outlive the agent, so their layout is a stored format: lib.rs has its version and its twin in Rust.
// Addresses and ports are in the network's byte order, and IPv4 addresses are mapped into IPv6.
#pragma once
#include "kernel.h"

struct address { u32 words[4]; };
struct endpoint { struct address address; u16 port, unused; };

// What the agent writes.

// `node` is 0 for a Service's own address. For a port of a node, the address is unspecified unless the port is bound.
struct frontend { struct address address; u64 node; u16 port; u8 protocol, unused[5]; };
enum { ANY_NODE = 1 };
// Names a list of backends; with `slot`, one of them.
struct pool_id { u64 owner, node; u16 port; u8 protocol, ipv6; u32 slot; };
struct pool { u32 size, affinity_seconds; };
struct member { struct pool_id pool; struct endpoint backend; u32 unused; };
struct node { u64 id, is_local; };
// By the number that a filter has as its class, which a pod cannot forge. `node` is 0 on a pod's link.
struct link { u64 node; u8 mac[6], unused[2]; };
struct route { u32 bits, link; struct address destination; };

MAP(frontends, HASH, struct frontend, struct pool_id, 1 << 17, NO_PREALLOC);
MAP(pools, HASH, struct pool_id, struct pool, 1 << 17, NO_PREALLOC);
MAP(backends, HASH, struct pool_id, struct endpoint, 1 << 19, NO_PREALLOC);
// Only of pools whose clients stay with a backend for as long as it is listed: UDP, and session affinity.
MAP(members, HASH, struct member, u8, 1 << 17, NO_PREALLOC);
MAP(nodes, HASH, struct address, struct node, 1 << 16, NO_PREALLOC);
MAP(links, HASH, u32, struct link, 1 << 12, NO_PREALLOC);
// The gateway; unspecified for a destination on the link.
MAP(routes, LPM_TRIE, struct route, struct address, 1 << 16, NO_PREALLOC);

// What the program writes.

struct tuple { struct address source, destination; u16 source_port, destination_port; };
struct flow_key { struct tuple tuple; u16 link; u8 protocol, unused; };
// One direction of a translated connection.
struct flow {
	struct bpf_spin_lock lock;
	struct tuple to;
	// In ticks; 0 until a packet has passed.
	u32 seen;
	u16 account;
	u8 is_reply, is_hairpin, finished, reset, claimed, unused;
};
struct client { struct pool_id pool; struct address address; u64 link; };
struct affinity { struct endpoint backend; u32 used; };
struct datagram { struct address source, destination; u32 id, link; };

#define FLOWS (1 << 18)
// Accounts other than links' numbers.
enum { TOTAL, OUTSIDERS };
enum refusal { NO_BACKEND, TABLE_FULL, NO_PORT, REFUSALS };

MAP(flows, HASH, struct flow_key, struct flow, 2 * FLOWS, NO_PREALLOC);
// Each connection's outbound key, once, in the order in which they are checked for expiry.
struct { MAP_OF(QUEUE, FLOWS, 0); struct flow_key *value; } rota SECTION(".maps");
// How many connections each account has.
MAP(usage, ARRAY, u32, s64, 1 << 16, 0);
MAP(refusals, PERCPU_ARRAY, u32, u64, REFUSALS, 0);
// Losing one of these costs no connection, so the oldest give way.
MAP(affinities, LRU_HASH, struct client, struct affinity, 1 << 15, 0);
// When UDP last passed untranslated: [0] outbound, [1] inbound from a node.
struct direct { u32 seen[2]; };
MAP(direct_udp, LRU_HASH, struct flow_key, struct direct, 1 << 13, 0);
// The ports of a datagram, for its later fragments.
MAP(fragments, LRU_HASH, struct datagram, u32, 1 << 12, 0);

// What both write.

// Connections that have had no answer yet, or a refusal, by their first packet as its sender wrote it.
enum fate { WAITING = REFUSALS, REFUSED };
MAP(attempts, LRU_HASH, struct flow_key, u32, 1 << 13, 0);
// The outbound keys of UDP that has come in, so that only a first datagram counts as an attempt.
MAP(heard_udp, LRU_HASH, struct flow_key, u8, 1 << 14, 0);
