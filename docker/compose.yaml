# docker compose -f docker/compose.yaml up --build
name: rollserve

services:
  rollserve:
    image: rollserve
    build:
      context: ..
      dockerfile: docker/Dockerfile
    ports:
      - 127.0.0.1:8080:8080
    environment:
      HF_TOKEN: # passed on, if it is set
      SERVING_SAGEMAKER_RUNTIME: "true"
    volumes:
      - ${MODEL_STORE:-../model_store}:/opt/ml/model:ro
      - scratch:/tmp # keeps the downloads
    user: "10001:10001"
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s # longer than shutdown_timeout

volumes:
  scratch:
