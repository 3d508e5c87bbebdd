# From the repository's root: docker build --file deploy/Dockerfile --tag watchlearn .
FROM python:3.14-slim AS build
ENV UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
WORKDIR /src
COPY .python-version constraints.txt ./
COPY scripts/create_venv.sh scripts/install_torch.sh scripts/
RUN scripts/create_venv.sh /opt/venv && scripts/install_torch.sh /opt/venv
COPY . .
RUN .tools/uv pip install --python /opt/venv --constraint constraints.txt '.[hdf5]'

FROM python:3.14-slim
COPY --from=build /opt/venv /opt/venv
RUN useradd --create-home --uid 10001 watchlearn
USER 10001
WORKDIR /home/watchlearn
ENV PATH=/opt/venv/bin:$PATH
# This compiles for the build machine's processor. Any other processor compiles on first use.
RUN watchlearn warm-up
EXPOSE 8470 8471
ENTRYPOINT ["watchlearn"]
CMD ["--help"]
