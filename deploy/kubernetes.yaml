# The broker's account in the namespace of its pilots, with no more rights than it needs:
#   kubectl apply --namespace pilots --filename kubernetes.yaml
# docs/kubernetes.md shows how to make a kubeconfig for it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: pilot-broker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pilot-broker
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, patch, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, get, patch, delete]
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list]
  # In a Role this covers only its own namespace. It tells an empty namespace from a misspelt one.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pilot-broker
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: pilot-broker
subjects:
  - kind: ServiceAccount
    name: pilot-broker
