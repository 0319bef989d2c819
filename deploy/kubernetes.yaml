# A training Job with Feedline as its sidecar. Needs Kubernetes 1.29 or later.
# Set the image, and the claim that holds the data.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        app.kubernetes.io/name: feedline
    spec:
      restartPolicy: Never
      securityContext: # the daemon serves only its own uid
        runAsUser: 1000
        runAsNonRoot: true
      initContainers:
        - name: feedline
          image: &image feedline:0.1.0
          restartPolicy: Always # a sidecar: it starts before the trainer, and is stopped after it
          # The metrics are on the pod's loopback only. docs/reference/deployment.md says how to scrape them.
          command: [feedline, serve, photos.yaml, --set, root=/data, --metrics-port, "9464"]
          env: &env
            - {name: FEEDLINE_ADDRESS, value: /run/feedline/private/daemon.sock}
          volumeMounts: &mounts
            - {name: socket, mountPath: /run/feedline}
            - {name: data, mountPath: /data, readOnly: true}
          resources: # a worker for each CPU, and a quarter of the memory for batches
            limits: {cpu: "8", memory: 16Gi}
          # The kubelet cannot reach the pod's loopback, so the probes are commands.
          startupProbe:
            exec: &status
              command: [feedline, status]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 60
          livenessProbe:
            exec: *status
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 4
      containers:
        - name: trainer
          image: *image
          command: [python, train.py]
          env: *env
          volumeMounts: *mounts
          resources:
            requests: {cpu: "2", memory: 4Gi}
      volumes:
        - name: socket
          emptyDir: {}
        - name: data
          persistentVolumeClaim: {claimName: photos, readOnly: true}
