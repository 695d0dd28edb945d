{{- define "llmserve.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name | replace "." "-" | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "llmserve.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "llmserve.labels" -}}
{{ include "llmserve.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "llmserve.scheme" -}}
{{ .Values.tls.secretName | empty | ternary "http" "https" }}
{{- end }}

{{/* One word of a command line. Kubernetes would expand $(NAME) in it, and halve $$. */}}
{{- define "llmserve.word" -}}
{{- $whole := and (kindIs "float64" .) (eq (float64 .) (floor .)) -}}
{{ $whole | ternary (int64 .) . | toString | replace "$" "$$" | quote }}
{{- end }}

{{- define "llmserve.check" -}}
{{- if not .Values.image.repository }}
{{- fail "Set image.repository to where you pushed the image built from llmserve's Dockerfile." }}
{{- end }}
{{- if and .Values.plan .Values.model }}
{{- fail "A plan names its model. Set either plan or model." }}
{{- end }}
{{- $owned := dict "--host" "service" "--port" "service.port" "--drain" "drainSeconds" "--model" "model" "--log-format" "logFormat" "--api-key" "apiKeys.secretName" "--api-key-file" "apiKeys.secretName" "--tls-cert" "tls.secretName" "--tls-key" "tls.secretName" }}
{{- range .Values.args }}
{{- $flag := toString . | splitList "=" | first }}
{{- if regexMatch "^--\\S+\\s" $flag }}
{{- fail (printf "args: %q is several words. Make each an item of the list." .) }}
{{- end }}
{{- if hasKey $owned $flag }}
{{- fail (printf "The chart sets %s. Take it out of args, and set %s." $flag (get $owned $flag)) }}
{{- end }}
{{- end }}
{{- end }}
