# The context is the unpacked tarball of `make dist`. The wheels bring CUDA; for a driver before 580, set BUILD=cu126.
ARG BASE=debian:bookworm-slim
FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libstdc++6 && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 7460 --create-home --home-dir /var/lib/coord coord
COPY bin/coord bin/coord-trainer /usr/local/bin/
ENV COORD_RUNTIMES=/opt/coord
ARG BUILD=cu130
RUN coord setup --build ${BUILD} && chmod -R a+rX /opt/coord
USER 7460
ENV HOME=/var/lib/coord NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /var/lib/coord
ENTRYPOINT ["coord"]
CMD ["agent"]
