// Translates Services on one link: `kuryr_egress` replaces a Service's address and port with a backend's, and
// `kuryr_ingress` restores them. Both leave all else alone, for the next filter.
#include "flows.h"
#include "refuse.h"

char _license[] SECTION("license") = "Apache-2.0";

// In tc_index: translated, and passing the filter again with its new next hop.
#define TRANSLATED 0x6b79

// The relay range, to which nftables sends the clients of node ports: 169.254.75.0/24 and fd6b:7572:7972::/120.
INLINE bool is_relay(const struct packet *p)
{
	const u32 *words = p->key.tuple.destination.words;
	if (p->ipv6)
		return words[0] == net32(0xfd6b7572) && words[1] == net32(0x79720000);
	return (words[3] & net32(0xffffff00)) == net32(0xa9fe4b00);
}

INLINE struct pool_id *find_pool(const struct packet *p, const struct link *link, u32 time)
{
	const struct tuple *tuple = &p->key.tuple;
	struct frontend key = { tuple->destination, .port = tuple->destination_port, .protocol = p->key.protocol };
	struct pool_id *id;
	if (link->node && is_relay(p)) {
		key.node = link->node;
	} else {
		if ((id = map_lookup(&frontends, &key)))
			return id;
		struct node *node = map_lookup(&nodes, &tuple->destination);
		if (!node)
			return 0;
		// An answer to a node is not a call, whichever port the node has called from.
		struct direct *direct = p->key.protocol == UDP ? map_lookup(&direct_udp, &p->key) : 0;
		if (direct && direct->seen[1] && time - direct->seen[1] < UNANSWERED)
			return 0;
		key.node = node->id;
		if ((id = map_lookup(&frontends, &key)))
			return id;
	}
	key.address = p->ipv6 ? (struct address){} : mapped(0);
	if ((id = map_lookup(&frontends, &key)))
		return id;
	key.node = ANY_NODE;
	return map_lookup(&frontends, &key);
}

INLINE bool is_member(const struct pool_id *id, const struct address *address, u16 port)
{
	struct member member = { *id, { *address, port } };
	return map_lookup(&members, &member);
}

INLINE bool pick_backend(const struct packet *p, const struct pool_id *id, struct tuple *to, u32 time)
{
	struct pool *pool = map_lookup(&pools, id);
	u32 size = pool ? pool->size : 0;
	if (!size)
		return false;
	// Outsiders share one source address, but each has a relay address of its own.
	struct client client = { *id, .link = p->key.link };
	if (is_relay(p))
		client.address = p->key.tuple.destination;
	u32 seconds = pool->affinity_seconds;
	struct affinity *known = seconds ? map_lookup(&affinities, &client) : 0;
	if (known && time - known->used <= TICKS(seconds) + 1 &&
	    is_member(id, &known->backend.address, known->backend.port)) {
		known->used = time;
		to->destination = known->backend.address, to->destination_port = known->backend.port;
		return true;
	}
	client.pool.slot = random_u32() % size;
	struct endpoint *backend = map_lookup(&backends, &client.pool);
	client.pool.slot = 0;
	// The pool has just shrunk.
	if (!backend && !(backend = map_lookup(&backends, &client.pool)))
		return false;
	to->destination = backend->address, to->destination_port = backend->port;
	if (seconds) {
		struct affinity affinity = { *backend, time };
		map_update(&affinities, &client, &affinity, ANY);
	}
	return true;
}

// The frame is addressed to the next hop for the Service, which need not be the backend's.
INLINE int send_to(struct __sk_buff *skb, const struct packet *p, const struct address *destination)
{
	struct route route = { 32 + 128, p->key.link, *destination };
	const struct address *hop = map_lookup(&routes, &route);
	if (!hop)
		return TC_CONTINUE;
	if (!(hop->words[0] | hop->words[3]))
		hop = &route.destination;
	// Left to find the hop itself, the helper leaks the packet's old route on kernels before 6.18.
	struct bpf_redir_neigh neighbour = { AF_INET, { hop->words[3] } };
	if (hop->words[0])
		neighbour = (struct bpf_redir_neigh){ AF_INET6, { hop->words[0], hop->words[1], hop->words[2], hop->words[3] } };
	skb->tc_index = TRANSLATED;
	return redirect_neigh(skb->ifindex, &neighbour, sizeof(neighbour), 0);
}

INLINE int send(struct __sk_buff *skb, const struct packet *p, const struct flow *flow)
{
	if (!rewrite(skb, p, &flow->to))
		return TC_DROP;
	return flow->is_hairpin ? turn_around(skb) : send_to(skb, p, &flow->to.destination);
}

// Whether a packet in this direction can belong to the flow. A hairpin's replies are outbound too.
INLINE bool fits(const struct flow *flow, bool outbound)
{
	return flow && (!flow->is_reply || flow->is_hairpin) == outbound && flow->to.destination_port;
}

INLINE void note_direct(const struct flow_key *key, int direction, u32 time)
{
	struct direct *known = map_lookup(&direct_udp, key), new = {};
	(known ?: &new)->seen[direction] = time;
	if (!known)
		map_update(&direct_udp, key, &new, ANY);
}

// An ICMP error quotes a packet of the other direction, and is translated as that packet's reply would be.
INLINE int translate_error(struct __sk_buff *skb, const struct packet *p, bool outbound)
{
	u8 type;
	if (p->is_fragment || load_bytes(skb, p->transport, &type, 1) ||
	    (p->ipv6 ? type > 4 : type != 3 && type != 11 && type != 12))
		return TC_CONTINUE;
	struct packet quoted = { .key.link = p->key.link, .network = p->transport + ICMP_HEADER, .ipv6 = p->ipv6 };
	u32 *old_ports = (u32 *)&quoted.key.tuple.source_port;
	if (!read_network(skb, &quoted) || quoted.is_later_fragment || load_bytes(skb, quoted.transport, old_ports, 4))
		return TC_CONTINUE;
	struct flow_key key = quoted.key;
	reverse(&key.tuple, &quoted.key.tuple);
	struct flow *flow = map_lookup(&flows, &key);
	bool is_translated = fits(flow, outbound);
	if (!outbound && type == (p->ipv6 ? 1 : 3)) {
		struct flow_key sent = quoted.key;
		if (is_translated)
			reverse(&sent.tuple, &flow->to);
		note_failure(&sent, REFUSED);
	}
	if (!is_translated || !same(&p->key.tuple.destination, &key.tuple.destination))
		return TC_CONTINUE;

	// A router on the way keeps its own address.
	bool is_peers = same(&p->key.tuple.source, &key.tuple.source);
	struct tuple *to = &key.tuple;
	reverse(to, &flow->to);
	u32 checksum = p->transport + 2, ports = *(u32 *)&to->source_port;
	s64 change = csum_diff(&quoted.key.tuple, 32, to, 32, 0);
	// A quoted IPv4 header's own checksum cancels the change out.
	if (p->ipv6 ? store_bytes(skb, quoted.network + 8, to, 32, 0) || l4_csum_replace(skb, checksum, 0, change, 0) :
		      write_addresses(skb, &quoted, to) < 0)
		return TC_DROP;
	if (l4_csum_replace(skb, checksum, *old_ports, ports, 4) || store_bytes(skb, quoted.transport, &ports, 4, 0))
		return TC_DROP;
	*to = flow->to;
	if (!is_peers)
		to->source = p->key.tuple.source;
	change = write_addresses(skb, p, to);
	if (change < 0 || (p->ipv6 && l4_csum_replace(skb, checksum, 0, change, PSEUDO_HEADER)))
		return TC_DROP;
	if (!outbound)
		return TC_CONTINUE;
	return flow->is_hairpin ? turn_around(skb) : send_to(skb, p, &to->destination);
}

INLINE bool read_start(struct __sk_buff *skb, struct packet *p)
{
	*p = (struct packet){ .key.link = skb->tc_classid, .network = ETHERNET, .ipv6 = skb->protocol == net16(0x86dd) };
	return (p->ipv6 || skb->protocol == net16(0x0800)) && !skb->vlan_present && read_network(skb, p);
}

INLINE bool is_icmp(const struct packet *p)
{
	return p->key.protocol == (p->ipv6 ? ICMP6 : ICMP);
}

// On a VM, the frames of pods with MACVLAN links pass the node's link too.
INLINE bool is_own_frame(struct __sk_buff *skb, const struct link *link)
{
	u16 mac[3], *own = (u16 *)link->mac;
	return !load_bytes(skb, 6, mac, 6) && mac[0] == own[0] && mac[1] == own[1] && mac[2] == own[2];
}

// For a packet that may start a connection, or that has to be checked against its pool again.
INLINE int start(struct __sk_buff *skb, const struct packet *p, struct flow *old, u32 time)
{
	const struct tuple *tuple = &p->key.tuple;
	u32 number = p->key.link;
	struct link *link = map_lookup(&links, &number);
	if (!link || (link->node && !is_own_frame(skb, link)))
		return TC_CONTINUE;
	struct flow flow = { .to = *tuple, .account = link->node && is_relay(p) ? OUTSIDERS : number };
	struct pool_id *id = find_pool(p, link, time);
	bool goes_on = p->key.protocol == UDP && fits(old, true) && !has_expired(&p->key, old, time);
	if (goes_on && (id ? is_member(id, &old->to.destination, old->to.destination_port) :
			     same(&old->to.destination, &tuple->destination))) {
		touch(old, p, time);
		return send(skb, p, old);
	}
	if (id) {
		if (!pick_backend(p, id, &flow.to, time))
			return refuse(skb, p, NO_BACKEND);
		// A stack takes no packet from its own address, so the Service's stands in for it.
		struct node *node = link->node ? map_lookup(&nodes, &flow.to.destination) : 0;
		flow.is_hairpin = same(&flow.to.destination, &tuple->source) || (node && node->is_local);
		if (flow.is_hairpin)
			flow.to.source = tuple->destination;
	} else {
		if (link->node && is_relay(p))
			return refuse(skb, p, NO_BACKEND);
		// No Service. It needs a flow only if its replies would look like those of one that is translated.
		struct flow_key reply;
		opposite(&reply, &p->key, &flow);
		if (!old && !map_lookup(&flows, &reply)) {
			if (p->key.protocol == UDP)
				note_direct(&p->key, 0, time);
			return TC_CONTINUE;
		}
	}
	touch(&flow, p, time);
	u32 outcome = open_flow(skb, p, &flow, old);
	if (outcome == OPENED)
		return send(skb, p, &flow);
	if (outcome != RACED)
		return refuse(skb, p, outcome);
	struct flow *winner = map_lookup(&flows, &p->key);
	return fits(winner, true) ? send(skb, p, winner) : TC_DROP;
}

SECTION("classifier") int kuryr_egress(struct __sk_buff *skb)
{
	struct packet p;
	if (skb->tc_index == TRANSLATED) {
		skb->tc_index = 0;
		return TC_CONTINUE;
	}
	if (!read_start(skb, &p))
		return TC_CONTINUE;
	if (is_icmp(&p))
		return translate_error(skb, &p, true);
	if (!read_transport(skb, &p))
		return TC_CONTINUE;
	struct flow *flow = map_lookup(&flows, &p.key);
	if (flow && flow->is_reply && !flow->is_hairpin)
		return TC_CONTINUE;
	// TCP that is under way without a flow goes on as it began: directly, or through a load balancer.
	bool may_start = p.key.protocol == TCP ? (p.tcp_flags & (SYN | ACK | RST)) == SYN : !p.is_later_fragment;
	if (!may_start && !fits(flow, true))
		return TC_CONTINUE;
	if (may_start)
		note_attempt(&p);
	u32 time = now();
	// Each SYN picks anew, so a retry gets past a dead backend. UDP looks at its pool once in a tick.
	bool is_settled = flow && (!may_start || flow->is_reply || (p.key.protocol == UDP && flow->seen == time));
	if (!is_settled)
		return start(skb, &p, flow, time);
	touch(flow, &p, time);
	return send(skb, &p, flow);
}

SECTION("classifier") int kuryr_ingress(struct __sk_buff *skb)
{
	struct packet p;
	if (!read_start(skb, &p))
		return TC_CONTINUE;
	// The node's link may route 127.0.0.0/8, for hostPorts. That must not open it to neighbours.
	if (!p.ipv6 && (net32(p.key.tuple.destination.words[3]) >> 24 == 127 || net32(p.key.tuple.source.words[3]) >> 24 == 127))
		return TC_DROP;
	if (is_icmp(&p))
		return translate_error(skb, &p, false);
	if (!read_transport(skb, &p))
		return TC_CONTINUE;
	struct flow *flow = map_lookup(&flows, &p.key);
	if (fits(flow, false) && (p.tcp_flags & (SYN | ACK)) != SYN) {
		u32 time = now();
		if (!has_expired(&p.key, flow, time)) {
			touch(flow, &p, time);
			note_answer(&p, &flow->to);
			return rewrite(skb, &p, &flow->to) ? TC_CONTINUE : TC_DROP;
		}
	}
	note_answer(&p, &p.key.tuple);
	if (p.key.protocol == UDP && map_lookup(&nodes, &p.key.tuple.source)) {
		struct flow_key answer = p.key;
		reverse(&answer.tuple, &p.key.tuple);
		// The sender of a hairpin only looks like a node.
		if (!map_lookup(&flows, &answer))
			note_direct(&answer, 1, now());
	}
	return TC_CONTINUE;
}
