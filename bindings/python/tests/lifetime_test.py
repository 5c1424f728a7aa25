"""Closing, collecting, forking, signals and exit, at the worst moments."""

import copy
import gc
import itertools
import os
import threading

import neap
from neap import Status
from support import PATIENCE, PORT, SMALL, Case, until

PRELUDE = """
        import os, signal, threading, neap
        from support import PATIENCE, PORT, SMALL, until
        host, client = neap.Node(settings=SMALL), neap.Node(settings=SMALL)
        server, port = host.serve(PORT), client.bind()
        address = host.listen()[0]
        service = client.service(address, PORT)
"""


def resources():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


class LifetimeTest(Case):
    def test_a_close_ends_every_wait_and_refuses_what_follows(self):
        host, client = self.node(), self.node()
        server, port = host.serve(PORT), client.bind()
        address = host.listen()[0]
        service = client.service(address, PORT)
        receive, call = self.background(port.receive), self.background(service.call, timeout=None)
        request = server.receive(PATIENCE)
        client.close(0)
        self.assertEqual(receive.exception(PATIENCE).status, Status.CLOSED)
        self.assertIsInstance(call.exception(PATIENCE), neap.OutcomeUnknownError)
        for use in client.bind, client.listen, port.receive, lambda: client.connect(address):
            with self.fails(neap.Error, Status.CLOSED):
                use()
        for use in service.call, lambda: port.send(1, PORT):
            with self.fails(neap.NotDeliveredError, Status.CLOSED):
                use()
        host.close(0)
        with self.fails(neap.Error, Status.CLOSED):
            request.reply()

    def test_threads_close_nodes_that_others_are_using(self):
        def repeat(use):
            with self.assertRaises(neap.Error):
                for _ in range(100_000):
                    use()

        for turn in range(20):
            host, client = self.node(), self.node()
            server, inbox, port = host.serve(PORT), host.bind(), client.bind()
            address = host.listen()[0]
            service, peer = client.service(address, PORT), client.connect(address)
            uses = [
                lambda: server.receive().reply(b"x"),
                lambda: port.send(peer, inbox.number, bytes(9000)),
                lambda: client.service(address, PORT).call(),
                inbox.receive,
                service.call,
            ]
            users = [self.background(repeat, use) for use in uses]
            for _ in range(turn):
                service.call()
            closers = [self.background(node.close, 0) for node in (host, client) * 2]
            for thread in users + closers:
                thread.result(PATIENCE)

    def test_objects_may_be_collected_in_any_order(self):
        gc.collect()
        before = resources()
        for order in itertools.permutations(range(4)):
            node = neap.Node(settings=SMALL)
            server = node.serve(PORT)
            with neap.Node(settings=SMALL) as client:
                service = client.service(node.listen()[0], PORT)
                call = self.background(service.call)
                parts = [node, server, server.receive(PATIENCE), node.bind()]
                parts[order[0]].cycle = parts[order[0]]
                del node, server
                for index in order:
                    parts[index] = None
                gc.collect(1)
                gc.collect()
                self.assertIsInstance(call.exception(PATIENCE), neap.Error)
        self.doCleanups()
        until(lambda: all(now <= then for now, then in zip(resources(), before)))

    def test_a_port_keeps_its_node_open(self):
        node = neap.Node(settings=SMALL)
        inbox, address = node.bind(PORT), node.listen()[0]
        del node
        gc.collect()
        client = self.node()
        client.bind().send(client.connect(address), PORT, b"still here", timeout=PATIENCE)
        self.assertEqual(inbox.receive(PATIENCE).payload, b"still here")

    def test_what_a_finalizer_brings_back_is_closed(self):
        saved = []

        class Holder:
            def __del__(self):
                saved.append(self)

        holder = Holder()
        holder.cycle, holder.node = holder, neap.Node(settings=SMALL)
        server = holder.node.serve(PORT)
        self.background(self.node().service(holder.node.listen()[0], PORT).call)
        holder.request = server.receive(PATIENCE)
        self.assertRaises((TypeError, ValueError), copy.deepcopy, holder.request)
        del holder, server
        gc.collect()
        self.assertRaises(neap.Error, saved[0].node.bind)
        self.assertRaises(neap.Error, saved[0].request.reply)

    def test_a_node_that_is_closed_frees_its_address_and_threads(self):
        before = set(threading.enumerate())
        with neap.Node(settings=SMALL) as node:
            node.bind()
            address = node.listen()[0]
        self.assertLessEqual(set(threading.enumerate()), before)
        self.assertEqual(self.node(listen=address).listen(), [address])

    def test_ctrl_c_interrupts_each_wait(self):
        self.run_program(PRELUDE + """
        def interrupted(wait, ready=lambda: None):
            def press():
                ready()
                os.kill(os.getpid(), signal.SIGINT)
            try:
                threading.Timer(0.1, press).start()
                wait()
            except KeyboardInterrupt:
                return True

        signal.signal(signal.SIGINT, signal.default_int_handler)
        requests = []
        assert interrupted(port.receive)
        assert interrupted(lambda: service.call(timeout=None),
                           lambda: requests.append(server.receive()))
        until(lambda: requests[0].abandoned)
        assert interrupted(lambda: host.close(None))
        assert list(server) == []
        """)

    def test_a_signal_handler_may_close_the_node(self):
        self.run_program(PRELUDE + """
        signal.signal(signal.SIGTERM, lambda *_: host.close())
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start()
        assert list(server) == []
        """)

    def test_the_interpreter_exits_while_threads_wait(self):
        self.run_program(PRELUDE + """
        def wait(use):
            try:
                use()
            except neap.Error:
                pass

        for use in port.receive, service.call:
            threading.Thread(target=wait, args=[use], daemon=True).start()
        request = server.receive(PATIENCE)
        """)

    def test_a_child_is_refused_and_does_the_parent_no_harm(self):
        self.run_program(PRELUDE + """
        replies = []
        caller = threading.Thread(target=lambda: replies.append(service.call().payload))
        caller.start()
        request = server.receive(PATIENCE)
        from_child, to_parent = os.pipe()
        from_parent, to_child = os.pipe()
        if os.fork() == 0:
            os.close(to_child)
            for use in (host.bind, host.listen, server.receive, service.call, request.reply,
                        lambda: port.send(1, PORT), lambda: client.disconnect(1)):
                try:
                    use()
                    raise AssertionError(use)
                except neap.Error as error:
                    assert error.status == neap.Status.FORKED, (use, error)
            del request
            service.close()
            client.close()
            with neap.Node(settings=SMALL) as node:
                own = node.bind()
                own.send(node.connect(node.listen()[0]), own.number)
            os.write(to_parent, b"!")
            os.read(from_parent, 1)
            raise SystemExit

        os.close(to_parent)
        assert os.read(from_child, 1) == b"!"
        request.reply(b"parent")
        caller.join()
        assert replies == [b"parent"]
        host.close()
        neap.Node(settings=SMALL | {"listen": address}).listen()  # The child does not hold it.
        os.close(to_child)
        assert os.wait()[1] == 0
        """)
