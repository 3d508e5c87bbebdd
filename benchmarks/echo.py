"""A bare grpcio stream that returns what it is sent. It prints its port."""

import asyncio

import grpc


async def echo_messages(requests, context):
    while (message := await context.read()) is not grpc.aio.EOF:
        await context.write(message)


async def main():
    server = grpc.aio.server()
    methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo_messages)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bare", methods)])
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(main())
