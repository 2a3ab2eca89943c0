"""Prints the answer over UDP and over TCP. Usage: resolve.py once|forever SERVER NAME"""

import sys
import time

import dns.exception
import dns.message
import dns.query

mode, server, name = sys.argv[1:]
while True:
    for protocol, ask in [("udp", dns.query.udp), ("tcp", dns.query.tcp)]:
        try:
            answer = ask(dns.message.make_query(name, "A"), server, timeout=3).answer
            print(protocol, *(record for records in answer for record in records), flush=True)
        except (dns.exception.DNSException, OSError) as error:
            print(protocol, repr(error), flush=True)
    if mode == "once":
        break
    time.sleep(0.2)
