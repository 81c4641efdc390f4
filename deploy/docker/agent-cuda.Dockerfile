# The context is the unpacked tarball of `make dist`. The wheels bring CUDA.
# The agent takes the build that suits each card and its driver. These two cover every driver from 525 on, and every card
# from the GTX 900 to the RTX 50 generation.
ARG BASE=debian:bookworm-slim
FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libstdc++6 && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 7460 --create-home --home-dir /var/lib/coord coord
COPY bin/coord bin/coord-trainer /usr/local/bin/
ENV COORD_RUNTIMES=/opt/coord
ARG BUILD="cu126 cu128"
RUN coord setup $(printf -- '--build %s ' ${BUILD}) && chmod -R a+rX /opt/coord
USER 7460
ENV HOME=/var/lib/coord NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not register it with the dynamic linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
VOLUME /var/lib/coord
ENTRYPOINT ["coord"]
CMD ["agent"]
