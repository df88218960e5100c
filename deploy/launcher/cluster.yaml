# Ray on GPU machines that you can reach by SSH, each with Docker and the NVIDIA Container Toolkit.
# Push the image of deploy/Dockerfile, fill in the addresses, the login and the image's name, then:
#   ray get-auth-token --generate
#   ray up deploy/launcher/cluster.yaml
# Each machine needs /srv/baton/models, writable by user 1000, and /srv/baton/env with the lines
# HF_TOKEN=... and BATON_API_KEY=...
cluster_name: baton

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
max_workers: 2

auth:
  ssh_user: ubuntu  # with user id 1000, as in the image, or the container cannot read the mounted token
  ssh_private_key: ~/.ssh/id_ed25519  # The launcher copies it to the head, which starts the others.

docker:
  image: registry.example.com/baton:0.1.0
  container_name: baton
  run_options:
    - --gpus all
    - --shm-size 16g
    - --ulimit memlock=-1
    - --ulimit nofile=65536:65536
    - --volume /srv/baton/models:/models
    - --env-file /srv/baton/env
    - --env RAY_AUTH_MODE=token
    # - --device /dev/infiniband

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
cluster_synced_files: []

# The image has everything. `ray stop` acts inside the container only.
head_start_ray_commands:
  - ray stop
  - ray start --head --port 6379 --object-store-memory 1000000000 --disable-usage-stats
    --autoscaling-config ~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address $RAY_HEAD_IP:6379 --object-store-memory 1000000000 --disable-usage-stats
