# Put three secrets in .env first: see docs/deployment.md.

x-evalworks: &evalworks
  build: .
  init: true
  restart: unless-stopped
  # Providers' keys, and any other variable that a suite names.
  env_file: .env
  environment:
    EVALWORKS_HOME: /data
    EVALWORKS_SECRET_KEY: ${EVALWORKS_SECRET_KEY:?set it in .env to the output of openssl rand -hex 32}
    EVALWORKS_DATABASE_URL: postgres://evalworks:${POSTGRES_PASSWORD}@postgres:5432/evalworks
    EVALWORKS_BROKER_URL: redis://:${REDIS_PASSWORD}@redis:6379/0
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}

x-checked: &checked
  interval: 15s
  timeout: 10s
  retries: 4
  start_period: 60s

services:
  web:
    <<: *evalworks
    command: [evalworks, serve, --host, 0.0.0.0, --port, "8000"]
    # For this machine only. A proxy that ends HTTPS lets others in.
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      <<: *checked
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client, sys;
          server = http.client.HTTPConnection('127.0.0.1', 8000, timeout=5);
          server.request('GET', '/healthz');
          sys.exit(server.getresponse().status != 200)

  worker:
    <<: *evalworks
    command: [evalworks, worker]
    # It takes up to 25 seconds to finish the calls that it has in flight.
    stop_grace_period: 40s
    healthcheck:
      <<: *checked
      interval: 60s
      test: [CMD, evalworks, worker, --check]

  postgres:
    image: postgres:17
    user: postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: evalworks
      POSTGRES_DB: evalworks
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env to the output of openssl rand -hex 32}
    volumes: ["database:/var/lib/postgresql/data"]
    shm_size: 256mb
    healthcheck:
      <<: *checked
      interval: 5s
      # Over TCP, which is closed while the image is still setting the database up.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, evalworks]

  redis:
    image: redis:7
    user: redis
    restart: unless-stopped
    # It holds nothing worth keeping.
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env to the output of openssl rand -hex 32}
    healthcheck:
      <<: *checked
      interval: 5s
      test: [CMD, redis-cli, -e, -p, "6379", ping]

volumes:
  database:
