# One raybat command on Kubernetes, with KubeRay 1.6 or later. Workers scale from zero, and all pods end with the job.
# Make the three edits marked EDIT, and then: kubectl create -f cloud/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: raybat-
spec:
  entrypoint: python jobs/tune_ct2.py --data /data/store --out /data/runs/ct2 --trials 24  # EDIT 1: the command
  backoffLimit: 2  # a job that lost its head gets a new cluster, and goes on from --out
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # it runs the job's driver, and never a trial
      template:
        spec:
          <<: &pod
            restartPolicy: Never  # as the autoscaler needs
            securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
            volumes:
              - name: data
                persistentVolumeClaim: {claimName: EDIT}  # EDIT 2: a ReadWriteMany claim, for data and runs
          containers:
            - <<: &container
                name: ray
                image: EDIT  # EDIT 3: built from cloud/Dockerfile
                volumeMounts: [{name: data, mountPath: /data}]
              env:
                - {name: RAYBAT_STORAGE, value: /data/runs}
                # What the groups below can grow to. Change it with them.
                - {name: RAYBAT_GROW_TO, value: "nodes=8,cpus=6,gpus=1 nodes=2,cpus=14"}
              resources:
                limits: {cpu: "2", memory: 12Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            <<: *pod
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - <<: *container
                resources:
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
      - groupName: cpu  # for preparing videos
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            <<: *pod
            containers:
              - <<: *container
                resources:
                  limits: {cpu: "14", memory: 24Gi}
