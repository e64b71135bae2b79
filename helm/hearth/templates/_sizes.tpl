{{/* Arithmetic on sizes. The schema has already checked how they are written. */}}

{{- define "hearth.bytes" -}}
{{- $text := toString . -}}
{{- $number := regexFind "^[0-9.]+" $text -}}
{{- $unit := trimPrefix $number $text | trimSuffix "B" | upper -}}
{{- $bytes := float64 $number -}}
{{- range until (get (dict "" 0 "K" 1 "M" 2 "G" 3 "T" 4) (trunc 1 $unit)) -}}
{{- $bytes = mulf $bytes (ternary 1024 1000 (hasSuffix "I" $unit)) -}}
{{- end -}}
{{- int64 $bytes -}}
{{- end }}

{{/* The sum of a list of sizes, rounded up, as Kubernetes writes it. */}}
{{- define "hearth.quantity" -}}
{{- $bytes := 0 -}}
{{- range . -}}
{{- $bytes = add $bytes (include "hearth.bytes" .) -}}
{{- end -}}
{{- $mebibytes := div (add $bytes 1048575) 1048576 -}}
{{- if mod $mebibytes 1024 }}{{ $mebibytes }}Mi{{ else }}{{ div $mebibytes 1024 }}Gi{{ end -}}
{{- end }}

{{/* The disk that an NVMe tier takes: its blocks, their index, and what its slabs leave free. */}}
{{- define "hearth.diskBytes" -}}
{{- $bytes := include "hearth.bytes" .size -}}
{{- add $bytes (div $bytes 100) (mul (max .claims 1) 268435456) -}}
{{- end }}

{{/* The memory for its index: 144 bytes a block, so enough for blocks of 144 KiB or more. */}}
{{- define "hearth.indexBytes" -}}
{{ div (include "hearth.bytes" .size) 1024 }}
{{- end }}
