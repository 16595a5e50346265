# The image for a site or the study lead, and the smaller one for a coordinator. From the repository's root:
#   docker build --file deploy/Dockerfile --tag blindsum:0.1.0 --build-arg TORCH_INDEX_URL .
#   docker build --file deploy/Dockerfile --tag blindsum-coordinator:0.1.0 --build-arg TORCH_BUILD=none .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# wheelhouse.sh explains these two.
ARG TORCH_BUILD=cpu
ARG TORCH_INDEX_URL
ENV PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY . .
RUN sh deploy/wheelhouse.sh /wheelhouse \
    && python3 -m venv /opt/blindsum \
    && /opt/blindsum/bin/pip install --no-index /wheelhouse/*.whl

FROM ${BASE}
RUN groupadd --gid 10001 blindsum \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /tmp --shell /usr/sbin/nologin blindsum \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/blindsum
COPY --from=build /opt/blindsum /opt/blindsum
ENV PATH=/opt/blindsum/bin:$PATH
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/blindsum
EXPOSE 8443
CMD ["blindsum", "--help"]
