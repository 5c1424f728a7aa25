import asyncio
import pickle
import random
import tempfile
from pathlib import Path

import neap
from neap import Status
from support import PATIENCE, PORT, Case


class DatagramsTest(Case):
    def connect(self, **settings):
        self.server, self.client = self.node(**settings), self.node(**settings)
        self.inbox, self.port = self.server.bind(PORT), self.client.bind()
        self.peer = self.client.connect(self.server.listen()[0])

    def test_bytes_go_there_and_back(self):
        for transport in "shm", "tcp":
            self.connect(transports=[transport])
            for size in 0, 1, 5000, 1 << 20:
                data = random.Random(size).randbytes(size)
                self.port.send(self.peer, PORT, bytearray(data), header=b"\0h\0")
                message = self.inbox.receive(PATIENCE)
                self.assertEqual((message.payload, message.header), (data, b"\0h\0"))
                self.inbox.send(message.peer, message.remote_port, memoryview(data)[::2])
                self.assertEqual(self.port.receive(PATIENCE).payload, data[::2])

    def test_a_failed_send_says_why(self):
        self.connect()
        with self.fails(neap.NotDeliveredError, Status.NO_SUCH_PORT, "not bound") as caught:
            self.port.send(self.peer, PORT + 1)
        copy = pickle.loads(pickle.dumps(caught.exception))
        self.assertEqual((copy.status, str(copy)), (Status.NO_SUCH_PORT, str(caught.exception)))
        with self.fails(neap.NotDeliveredError, Status.TOO_LARGE):
            self.port.send(self.peer, PORT, bytes(2 << 20))
        self.client.disconnect(self.peer)
        with self.assertRaises(neap.NotDeliveredError):
            self.port.send(self.peer, PORT)

    def test_a_send_says_why_its_connection_ended(self):
        client = self.node(cluster="other")
        port, peer = client.bind(), client.connect(self.node().listen()[0])
        for _ in "before", "after":
            with self.assertRaisesRegex(neap.NotDeliveredError, 'cluster "other"'):
                port.send(peer, PORT)

    def test_a_receive_times_out(self):
        port = self.node().bind()
        for timeout in -1, 0, 0.01:
            self.assertRaises(TimeoutError, port.receive, timeout)

    def test_an_unread_port_holds_its_sender_back_and_keeps_the_order(self):
        self.connect()
        count, filler = 400, bytes(100_000)  # More than both budgets.

        async def main():
            sends = [
                asyncio.create_task(self.port.send_async(self.peer, PORT, filler, header=b"%d" % n))
                for n in range(count)
            ]
            await sends[0]
            with self.fails(neap.NotDeliveredError, Status.DEADLINE):
                await self.port.send_async(self.peer, PORT, filler, timeout=0.3)
            self.assertLess(sum(send.done() for send in sends), count / 4)
            for n in range(count):
                self.assertEqual((await self.inbox.receive_async(PATIENCE)).header, b"%d" % n)
            await asyncio.gather(*sends)

        asyncio.run(main())

    def test_sends_that_wait_for_room_end_with_their_peer(self):
        self.connect()

        async def main():
            filler = bytes(1 << 20)
            sends = [
                asyncio.create_task(self.port.send_async(self.peer, PORT, filler))
                for _ in range(30)
            ]
            await sends[0]
            await self.server.close_async(0)
            await asyncio.wait_for(asyncio.gather(*sends, return_exceptions=True), PATIENCE)
            self.assertIsInstance(sends[-1].exception(), neap.NotDeliveredError)

        asyncio.run(main())

    def test_a_cancelled_receive_loses_nothing(self):
        self.connect()

        async def main():
            task = asyncio.create_task(self.inbox.receive_async())
            await asyncio.sleep(0)
            self.port.send(self.peer, PORT, b"kept")
            task.cancel()
            await asyncio.wait([task])
            self.assertTrue(task.cancelled())

        asyncio.run(main())
        self.assertEqual(self.inbox.receive(PATIENCE).payload, b"kept")

    def test_what_was_delivered_can_be_read_after_the_close(self):
        self.connect()
        for data in b"one", b"two":
            self.port.send(self.peer, PORT, data)
        self.server.close()
        self.assertEqual([message.payload for message in self.inbox], [b"one", b"two"])

    def test_wrong_arguments_are_refused(self):
        self.connect()
        send = self.port.send
        self.assertRaisesRegex(ValueError, "65535", self.client.bind, 65536 + PORT)
        self.assertRaisesRegex(ValueError, "65535", send, self.peer, -1)
        self.assertRaisesRegex(ValueError, "256", send, self.peer, PORT, header=bytes(257))
        self.assertRaisesRegex(ValueError, "NaN", self.port.receive, float("nan"))
        self.assertRaisesRegex(ValueError, "NUL", self.client.connect, "127.0.0.1:1\0")
        for payload in "text", 5, None:
            self.assertRaises(TypeError, send, self.peer, PORT, payload)
        with self.fails(neap.Error, Status.PORT_IN_USE, str(PORT)):
            self.server.bind(PORT)
        send(self.peer, PORT, timeout=float("inf"))

    def test_settings_go_over_a_profile(self):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "profile.yaml")
            path.write_text("version: 1\nlisten: ['127.0.0.1:0', '127.0.0.2:0']\n")
            settings = {"checksums": False, "plugin_path": [Path(directory)]}
            with neap.Node(path, settings=settings) as node:
                hosts = [address.split(":")[0] for address in node.listen()]
                self.assertEqual(hosts, ["127.0.0.1", "127.0.0.2"])
            with self.fails(neap.Error, Status.BAD_PROFILE, "bugdet"):
                neap.Node(path, settings={"memory.bugdet": 1})
