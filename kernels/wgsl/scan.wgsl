{# The selective scan; ir/scan.py lists the parts. A thread takes one channel through one chunk of time, which it holds
   in registers, for one state after another. Only the carries walk over all chunks, a thread for each state.
   Steps past the end of time, and channels past the last, get a delta and a gradient of 0, which change nothing. #}
{% extends "wgsl/kernel.wgsl" %}

{% block declarations %}
{% set b, k, t, s, i = var("b", f.batch), var("k", f.chunks), var("t", f.time), var("s", f.width), var("i", f.channels) %}
{% for name in ["x", "delta", "z", "g", "b", "c"] if name in f.operands %}
fn {{ name }}_at(b: i32, t: i32, {{ "s" if name in ["b", "c"] else "i" }}: i32) -> f32 {
  var value: f32;
{% if f.time % L %}
  if (t >= {{ f.time }}) { return 0.0; }
{% endif %}
  {{ fetch("value", name, b, t, s if name in ["b", "c"] else i) | indent(2) }}
  return {{ "softplus_f32(value)" if name == "delta" and f.softplus else "value" }};
}
{% endfor %}
{% if f.part == "gradients" %}
var<workgroup> terms: array<f32, {{ 2 * L * (threads + 1) }}>;  // of db and dc: [step][thread]
{% endif %}
{% endblock %}

{% block body %}
{% set b, k, t, s, i = var("b", f.batch), var("k", f.chunks), var("t", f.time), var("s", f.width), var("i", f.channels) %}
{% if f.part in ["carry", "adjoint_carry"] %}
{% set forward = f.part == "carry" %}
  let element = group * {{ threads }} + thread;
  if (element >= {{ f.batch * f.width * f.channels }}) { return; }
  let i = element % {{ f.channels }};
  let s = element / {{ f.channels }} % {{ f.width }};
  let b = element / {{ f.channels * f.width }};
  var h: f32;
  var rate: f32;
  {{ fetch("h", "h0" if forward else "gh", b, s, i) | indent(2) }}
  {{ fetch("rate", "a", s, i) | indent(2) }}
  {{ put("states", "h", b, 0 if forward else f.chunks, s, i) }}
  // Several chunks are fetched before any is used, so that their waits for memory overlap.
  for (var trip = 0; trip < {{ f.chunks }}; trip += {{ ahead }}) {
{% for u in range(ahead) %}
    var local{{ u }}: f32;
    var span{{ u }}: f32;
    {
      let k = clamp_index({{ "trip + %d" % u if forward else "%d - trip" % (f.chunks - 1 - u) }}, {{ f.chunks - 1 }});
      {{ fetch("local%d" % u, "local", b, k, s, i) | indent(6) }}
      {{ fetch("span%d" % u, "span", b, k, i) | indent(6) }}
    }
{% endfor %}
{% for u in range(ahead) %}
    if (trip + {{ u }} < {{ f.chunks }}) {
      let k = {{ "trip + %d" % u if forward else "%d - trip" % (f.chunks - 1 - u) }};
      h = exp(span{{ u }} * rate) * h + local{{ u }};
      {{ put("states", "h", b, k + 1 if forward else k, s, i) }}
    }
{% endfor %}
  }
{% else %}
  let block = group % {{ f.blocks }};
  let k = group / {{ f.blocks }} % {{ f.chunks }};
  let b = group / {{ f.blocks * f.chunks }};
  let i = min(block * {{ threads }} + thread, {{ f.channels - 1 }});
  let real = i == block * {{ threads }} + thread;
  let t0 = k * {{ L }};
{% if "d" in f.operands %}
  var skip: f32;
  {{ fetch("skip", "d", i) | indent(2) }}
{% endif %}
{% for u in range(L) %}
  let delta{{ u }} = delta_at(b, t0 + {{ u }}, i);
{% if "x" in f.operands %}
  let x{{ u }} = x_at(b, t0 + {{ u }}, i);
  let drive{{ u }} = select(0.0, delta{{ u }} * x{{ u }}, real);
{% endif %}
{% if "d" in f.operands %}
  var y{{ u }} = skip * x{{ u }};
{% endif %}
{% if "g" in f.operands %}
  let dy{{ u }} = select(0.0, g_at(b, t0 + {{ u }}, i){{ " * silu_f32(z_at(b, t0 + %d, i))" % u if f.gated }}, real);
{% endif %}
{% if f.part == "gradients" %}
  var ddrive{{ u }} = 0.0;
  var ddelta{{ u }} = 0.0;
{% endif %}
{% endfor %}

  for (var s = 0; s < {{ f.width }}; s++) {
    var rate: f32;
    var h = 0.0;
    {{ fetch("rate", "a", s, i) | indent(4) }}
{% if f.time % L %}
    rate = select(rate, -3.0e38, bits_of(rate) == -0x800000);  // the steps past the end multiply it by 0
{% endif %}
{% if "states" in f.operands %}
    {{ fetch("h", "states", b, k, s, i) | indent(4) }}
{% endif %}
{% if f.part == "adjoint_summary" %}
{% for u in range(L) | reverse %}
    h = (h + dy{{ u }} * c_at(b, t0 + {{ u }}, s)) * exp(delta{{ u }} * rate);
{% endfor %}
{% else %}
{% for u in range(L) %}
    let decay{{ u }} = exp(delta{{ u }} * rate);
    let kept{{ u }} = decay{{ u }} * h;
    h = kept{{ u }} + drive{{ u }} * b_at(b, t0 + {{ u }}, s);
{% if f.part == "output" or (f.part == "gradients" and f.gated) %}
    y{{ u }} += h * c_at(b, t0 + {{ u }}, s);
{% endif %}
{% if f.part == "gradients" %}
    terms[{{ (L + u) * (threads + 1) }} + thread] = h * dy{{ u }};
{% endif %}
{% endfor %}
{% endif %}
{% if "local" in f.results %}
    if (real) { {{ put("local", "h", b, k, s, i) }} }
{% elif f.part == "gradients" %}
    var dh: f32;
    var drate = 0.0;
    {{ fetch("dh", "adjoints", b, k + 1, s, i) | indent(4) }}
{% for u in range(L) | reverse %}
    dh += dy{{ u }} * c_at(b, t0 + {{ u }}, s);
    ddrive{{ u }} += dh * b_at(b, t0 + {{ u }}, s);
    terms[{{ u * (threads + 1) }} + thread] = dh * drive{{ u }};
    ddelta{{ u }} += dh * kept{{ u }} * rate;
    drate += dh * kept{{ u }} * delta{{ u }};
    dh *= decay{{ u }};
{% endfor %}
    if (real) { {{ put("da", "drate", b * f.chunks + k, s, i) }} }
    workgroupBarrier();
    let t = t0 + thread % {{ L }};
    if ((thread < {{ 2 * L }}) & (t < {{ f.time }})) {
      var sums = vec4<f32>();
      for (var at = thread * {{ threads + 1 }}; at < thread * {{ threads + 1 }} + {{ threads }}; at += 4) {
        sums += vec4(terms[at], terms[at + 1], terms[at + 2], terms[at + 3]);
      }
      let sum = (sums.x + sums.y) + (sums.z + sums.w);
      if (thread < {{ L }}) { {{ put("db", "sum", b, var("block", f.blocks), s, t) }} }
      else { {{ put("dc", "sum", b, var("block", f.blocks), s, t) }} }
    }
    workgroupBarrier();
{% endif %}
  }

  if (!real) { return; }
{% if f.part == "summary" %}
  {{ put("span", "delta" ~ range(L) | join(" + delta"), b, k, i) }}
{% elif f.part != "adjoint_summary" %}
  var dskip = 0.0;
{% for u in range(L) %}
  if (t0 + {{ u }} < {{ f.time }}) {
    let t = t0 + {{ u }};
{% if f.part == "output" %}
    {{ put("y", "y%d" % u ~ (" * silu_f32(z_at(b, t, i))" if f.gated else ""), b, t, i) }}
{% else %}
    var slope = 1.0;
{% if f.softplus %}
    {{ fetch("slope", "delta", b, t, i) | indent(4) }}
    slope = sigmoid_f32(slope);
{% endif %}
    let x = x_at(b, t, i);
    dskip += dy{{ u }} * x;
    {{ put("dx", "ddrive%d * delta%d + dy%d * skip" % (u, u, u), b, t, i) }}
    {{ put("ddelta", "(ddelta%d + ddrive%d * x) * slope" % (u, u), b, t, i) }}
{% if f.gated %}
    let z = z_at(b, t, i);
    let gate = sigmoid_f32(z);
    {{ put("dz", "g_at(b, t, i) * gate * (1.0 + z * (1.0 - gate)) * y%d" % u, b, t, i) }}
{% endif %}
{% endif %}
  }
{% endfor %}
{% if f.part == "gradients" %}
  {{ put("dd", "dskip", b * f.chunks + k, i) }}
{% endif %}
{% endif %}
{% endif %}
{% endblock %}
