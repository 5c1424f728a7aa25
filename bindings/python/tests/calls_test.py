import asyncio
import time

import neap
from neap import Status
from support import PATIENCE, PORT, Case, until


class CallsTest(Case):
    def setUp(self):
        self.host, self.client = self.node(), self.node()
        self.server = self.host.serve(PORT)
        self.address = self.host.listen()[0]
        self.service = self.client.service(self.address, PORT)

    def start(self, **options):
        call = self.background(self.service.call, b"ask", header=b"verb", **options)
        return call, self.server.receive(PATIENCE)

    def test_a_request_is_answered_once(self):
        before = time.monotonic()
        call, request = self.start(timeout=1000)
        self.assertEqual((request.payload, request.header), (b"ask", b"verb"))
        self.assertTrue(before + 1000 <= request.deadline < before + 1000 + PATIENCE)
        self.assertFalse(request.abandoned)
        with self.fails(neap.Error, Status.TOO_LARGE, "max_reply_size"):
            request.reply(bytes(65537))
        request.reply(bytes(65536), header=b"fine")
        self.assertEqual(call.result(PATIENCE), neap.Reply(bytes(65536), b"fine"))
        with self.fails(neap.Error, Status.NOT_FOUND, "once"):
            request.reply()

    def test_a_service_may_take_larger_replies(self):
        self.service = self.client.service(self.address, PORT, max_reply_size=1 << 20)
        call, request = self.start(timeout=None)
        request.reply(bytes(1 << 20))
        self.assertEqual(call.result(PATIENCE).payload, bytes(1 << 20))

    def test_a_servers_error_comes_with_its_text_and_header(self):
        call, request = self.start()
        request.fail("the disk is füll", header=b"28")
        with self.fails(neap.ServerError, Status.SERVER_ERROR, "^the disk is füll$") as caught:
            call.result(PATIENCE)
        self.assertEqual(caught.exception.header, b"28")

    def test_a_dropped_request_ends_its_call(self):
        first, request = self.start()
        with request:
            pass
        second = self.start()[0]
        for call in first, second:
            with self.fails(neap.ServerError, Status.UNANSWERED):
                call.result(PATIENCE)

    def test_datagrams_do_not_disturb_the_ports_for_calls(self):
        port = self.client.bind()
        for peer, to in (self.address, PORT), (self.client.listen()[0], self.service._inbox.number):
            peer = self.client.connect(peer)
            for _ in range(100):  # More than the port could hold.
                port.send(peer, to, bytes(60_000), timeout=PATIENCE)
        call, request = self.start()
        request.reply(b"fine")
        self.assertEqual(call.result(PATIENCE).payload, b"fine")

    def test_a_late_call_may_have_run(self):
        call, request = self.start(timeout=1)
        with self.fails(neap.OutcomeUnknownError, Status.DEADLINE):
            call.result(PATIENCE)
        until(lambda: request.abandoned)

    def test_a_call_that_finds_no_server_did_not_run(self):
        self.host.close()
        with self.assertRaisesRegex(neap.NotDeliveredError, self.address):
            self.service.call(timeout=0.2)

    def test_only_a_repeatable_call_is_made_again(self):
        spare = self.node()
        second = spare.serve(PORT)
        self.service = self.client.service(f"{self.address}, {spare.listen()[0]}", PORT)
        (once, again), requests = zip(self.start(), self.start(repeatable=True))
        self.host.close(0)
        self.assertTrue(all(request.abandoned for request in requests))
        second.receive(PATIENCE).reply(b"spare")
        self.assertEqual(again.result(PATIENCE).payload, b"spare")
        self.assertIsInstance(once.exception(PATIENCE), neap.OutcomeUnknownError)

    def test_closing_a_service_cancels_its_calls(self):
        with self.service:
            call, _request = self.start()
        with self.fails(neap.OutcomeUnknownError, Status.CANCELLED):
            call.result(PATIENCE)
        with self.fails(neap.NotDeliveredError, Status.CLOSED, "service"):
            self.service.call()

    def test_threads_share_a_service_and_a_server(self):
        def serve():
            for request in self.server:
                request.reply(request.payload)

        def ask(thread):
            for n in range(200):
                data = b"%d %d" % (thread, n)
                self.assertEqual(self.service.call(data).payload, data)

        servers = [self.background(serve) for _ in range(3)]
        for caller in [self.background(ask, thread) for thread in range(8)]:
            caller.result(PATIENCE)
        self.host.close()
        for server in servers:
            server.result(PATIENCE)

    def test_more_tasks_call_than_the_budget_holds(self):
        async def serve():
            async for request in self.server:
                request.reply(request.header)

        async def main():
            headers, filler = [b"%d" % n for n in range(2000)], bytes(20_000)
            async with self.host:
                serving = asyncio.create_task(serve())
                calls = [self.service.call_async(filler, header=each) for each in headers]
                self.assertEqual([reply.payload for reply in await asyncio.gather(*calls)], headers)
            await serving

        asyncio.run(main())

    def test_a_call_is_cancelled_with_its_task(self):
        async def main():
            task = asyncio.create_task(self.service.call_async(timeout=None))
            request = await self.server.receive_async(PATIENCE)
            self.assertFalse(request.abandoned)
            task.cancel()
            await asyncio.wait([task])
            self.assertTrue(task.cancelled())
            until(lambda: request.abandoned)

        asyncio.run(main())

    def test_a_close_waits_for_open_requests(self):
        async def main():
            call = asyncio.create_task(self.service.call_async())
            request = await self.server.receive_async(PATIENCE)
            closing = asyncio.create_task(self.host.close_async(PATIENCE))
            self.assertFalse((await asyncio.wait([closing], timeout=0.2))[0])
            request.reply(b"last")
            self.assertEqual((await call).payload, b"last")
            await closing

        asyncio.run(main())
