# A coordinator and agents on one machine. `make images` builds the images.
#   docker compose --profile nvidia up -d      # or amd, or cpu
#   export COORD_TOKEN=$(docker compose exec -T coordinator cat /var/lib/coord/admin.token)
version: "3.9"

x-agent: &agent
  restart: unless-stopped
  depends_on: [coordinator]
  # Time to leave a job between two steps, and to deliver a checkpoint.
  stop_grace_period: 5m
  volumes: ["tokens:/var/lib/coord-tokens:ro"]

services:
  coordinator:
    image: ${COORD_IMAGES:-coord}/coordinator:${COORD_TAG:-latest}
    restart: unless-stopped
    # Add the address at which other machines reach this one.
    command: [serve, --data-dir, /var/lib/coord, --advertise, "coordinator:7460,${COORD_ADDRESS:-localhost:7460}"]
    ports: ["${COORD_PORT:-7460}:7460"]
    volumes: ["data:/var/lib/coord"]

  # Copies only the agent token to the agents, since the admin token is in the same folder.
  tokens:
    image: ${COORD_IMAGES:-coord}/coordinator:${COORD_TAG:-latest}
    user: root
    entrypoint: [sh, -c, "until install -o 7460 -m 400 /data/agent.token /tokens/ 2> /dev/null; do sleep 1; done"]
    volumes: ["data:/data:ro", "tokens:/tokens"]

  nvidia:
    <<: *agent
    profiles: [nvidia]
    image: ${COORD_IMAGES:-coord}/agent-cuda:${COORD_TAG:-latest}
    command: &join [agent, --token-file, /var/lib/coord-tokens/agent.token, --site, compose]
    # NCCL communicates between cards through shared memory.
    shm_size: 1g
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  amd:
    <<: *agent
    profiles: [amd]
    image: ${COORD_IMAGES:-coord}/agent-rocm:${COORD_TAG:-latest}
    command: *join
    shm_size: 1g
    devices: [/dev/kfd, /dev/dri]
    # The number of the host's `render` group: getent group render
    group_add: ["${RENDER_GROUP:-109}"]

  cpu:
    <<: *agent
    profiles: [cpu]
    image: ${COORD_IMAGES:-coord}/agent-cpu:${COORD_TAG:-latest}
    command: [agent, --token-file, /var/lib/coord-tokens/agent.token, --site, compose, --device, cpu, --threads, "1"]

volumes:
  data:
  tokens:
