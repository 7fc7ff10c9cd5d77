{# All are read_write because tensors share buffers. A slot that is read four at a time is an array of vec4. #}
{% for dtype in kernel.slots %}
{% set slot, t = loop.index0, "f32" if dtype == "float32" else "i32" %}
@group(0) @binding({{ slot }}) var<storage, read_write> b{{ slot }}: array<{{ "vec4<f32>" if slot in wide else t }}>;
fn load{{ slot }}(i: i32) -> {{ t }} { return b{{ slot }}{{ "[i >> 2u][i & 3]" if slot in wide else "[i]" }}; }
{% endfor %}
