# kubectl apply --kustomize deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - broker.yaml
  - agent.yaml
images:
  # Build deploy/Dockerfile, push it where the cluster can pull it, and name it here.
  - name: allotment
    newName: registry.example.org/allotment
    newTag: 0.2.0
