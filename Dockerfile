# Every service, and the base of every pool's image.
#
#     docker build --tag tailrace:0.1.0 --build-arg EXTRAS=bedrock,redis .
ARG PYTHON=python:3.12.13-slim-trixie

FROM ${PYTHON} AS build
ARG EXTRAS=""
COPY . /source
RUN python -m venv /opt/tailrace \
    && /opt/tailrace/bin/pip install --no-cache-dir --constraint /source/constraints.txt \
        "/source${EXTRAS:+[$EXTRAS]}"

FROM ${PYTHON}
RUN groupadd --gid 10001 tailrace \
    && useradd --uid 10001 --gid 10001 --home-dir /data --no-create-home tailrace \
    && install --directory --owner 10001 --group 10001 /app /data
COPY --from=build /opt/tailrace /opt/tailrace
# Only /data and /tmp need to be writable. Downloaded models go to /data/.cache.
ENV PATH=/opt/tailrace/bin:$PATH HOME=/data PYTHONUNBUFFERED=1
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /app
EXPOSE 8080 9464
ENTRYPOINT ["tailrace"]
CMD ["--help"]
