// The table of translated connections. Nothing is evicted, and it needs no agent: each new connection checks a few
// old ones for expiry.
#pragma once
#include "packet.h"

// A tick is 2^28 ns, about a quarter of a second.
#define TICKS(seconds) ((u32)((seconds) * 1000000000ull >> 28))
#define CLOSED TICKS(10)
#define UNANSWERED TICKS(30)
#define IDLE_UDP TICKS(120)
#define IDLE_TCP TICKS(86400)
#define CHECKS_PER_FLOW 2
#define PORT_TRIES 16

INLINE u32 now(void)
{
	return (coarse_nanoseconds() >> 28) + 1;
}

// The key under which the other direction arrives.
INLINE void opposite(struct flow_key *to, const struct flow_key *key, const struct flow *flow)
{
	*to = *key;
	reverse(&to->tuple, &flow->to);
}

INLINE void touch(struct flow *flow, const struct packet *p, u32 time)
{
	flow->seen = time;
	flow->finished |= p->tcp_flags & FIN;
	// Any later packet shows that a reset was not accepted.
	flow->reset = p->tcp_flags & RST;
}

INLINE bool has_expired(const struct flow_key *key, const struct flow *flow, u32 time)
{
	// Another processor's clock may be a tick ahead.
	if (flow->seen && (int)(time - flow->seen) <= (int)CLOSED)
		return false;
	struct flow_key other_key;
	opposite(&other_key, key, flow);
	const struct flow *other = map_lookup(&flows, &other_key);
	if (!other)
		return true;
	u32 limit = key->protocol == TCP ? IDLE_TCP : IDLE_UDP;
	if (flow->reset || other->reset || (flow->finished && other->finished))
		limit = CLOSED;
	else if (!flow->seen || !other->seen)
		limit = UNANSWERED;
	return (int)(time - (flow->seen > other->seen ? flow->seen : other->seen)) > (int)limit;
}

// Gives one processor the right to end or replace a connection, and ends its replies.
INLINE bool claim(const struct flow_key *key, struct flow *flow)
{
	spin_lock(&flow->lock);
	bool taken = flow->claimed;
	flow->claimed = true;
	spin_unlock(&flow->lock);
	if (taken)
		return false;
	struct flow_key reply;
	opposite(&reply, key, flow);
	map_delete(&flows, &reply);
	return true;
}

INLINE void charge(u32 account, s64 amount)
{
	u32 total = TOTAL;
	s64 *all = map_lookup(&usage, &total), *own = map_lookup(&usage, &account);
	if (all && own) {
		__sync_fetch_and_add(all, amount);
		__sync_fetch_and_add(own, amount);
	}
}

// No account may hold more than is left free, so the greediest always leave room for the others.
INLINE bool has_room(u32 account)
{
	u32 total = TOTAL;
	s64 *all = map_lookup(&usage, &total), *own = map_lookup(&usage, &account);
	return all && own && *own < FLOWS - *all;
}

INLINE int check_one_for_expiry(u32 time)
{
	struct flow_key key;
	if (queue_pop(&rota, &key))
		return 0;
	struct flow *flow = map_lookup(&flows, &key);
	if (!flow)
		return 0;
	u32 link = key.link, account = flow->account;
	if ((map_lookup(&links, &link) && !has_expired(&key, flow, time)) || !claim(&key, flow))
		return queue_push(&rota, &key, ANY);
	map_delete(&flows, &key);
	charge(account, -1);
	return 0;
}

// Whether replies with this key belong to a connection that is not translated.
INLINE bool is_direct(struct __sk_buff *skb, bool ipv6, const struct flow_key *reply, u32 time)
{
	if (reply->protocol == UDP) {
		struct flow_key outbound = *reply;
		reverse(&outbound.tuple, &reply->tuple);
		struct direct *direct = map_lookup(&direct_udp, &outbound);
		return direct && direct->seen[0] && time - direct->seen[0] < IDLE_UDP;
	}
	const struct tuple *tuple = &reply->tuple;
	u32 ipv4[3] = { tuple->source.words[3], tuple->destination.words[3], *(u32 *)&tuple->source_port };
	struct bpf_sock *socket = ipv6 ? tcp_socket(skb, (void *)tuple, 36, CURRENT_NETNS, 0) :
					 tcp_socket(skb, ipv4, 12, CURRENT_NETNS, 0);
	if (!socket)
		return false;
	bool is_connected = socket->state != TCP_LISTEN;
	socket_release(socket);
	return is_connected;
}

// Registers the replies of `flow`, and changes its source port if another connection's would look the same.
INLINE bool expect_replies(struct __sk_buff *skb, const struct packet *p, struct flow *flow, u32 time)
{
	struct flow reply = { .is_reply = true, .is_hairpin = flow->is_hairpin };
	struct flow_key key;
	reverse(&reply.to, &p->key.tuple);
#pragma nounroll
	for (int i = 0; i < PORT_TRIES; i++) {
		opposite(&key, &p->key, flow);
		if (!is_direct(skb, p->ipv6, &key, time) && !map_update(&flows, &key, &reply, NOEXIST))
			return true;
		flow->to.source_port = net16(random_u32() | 0x8000);
	}
	return false;
}

enum opening { OPENED = REFUSALS, RACED };

// Starts a connection, in place of `old` if there is one. Gives an opening or a refusal.
INLINE u32 open_flow(struct __sk_buff *skb, const struct packet *p, struct flow *flow, struct flow *old)
{
	u32 time = flow->seen;
	if (old) {
		flow->account = old->account;
		if (!claim(&p->key, old))
			return RACED;
	} else {
		for (int i = 0; i < CHECKS_PER_FLOW; i++)
			check_one_for_expiry(time);
		if (!has_room(flow->account))
			return TABLE_FULL;
	}
	u32 outcome = NO_PORT;
	if (expect_replies(skb, p, flow, time)) {
		long error = map_update(&flows, &p->key, flow, old ? EXIST : NOEXIST);
		if (!error && old)
			return OPENED;
		if (!error && !queue_push(&rota, &p->key, ANY)) {
			charge(flow->account, 1);
			return OPENED;
		}
		struct flow_key reply;
		opposite(&reply, &p->key, flow);
		map_delete(&flows, &reply);
		if (!error)
			map_delete(&flows, &p->key);
		outcome = error == -17 /* EEXIST */ ? RACED : TABLE_FULL;
	}
	// It stays on the rota, and leads to no reply but its own, so it ends at its next check.
	if (old) {
		old->to = (struct tuple){};
		old->seen = 0;
		old->claimed = false;
	}
	return outcome;
}
