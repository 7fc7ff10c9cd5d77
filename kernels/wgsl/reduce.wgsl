{# Shared by rows and columns: `team` threads, `apart` apart, each take every team-th term and then combine them. #}
{% macro declare(reducers, threads, team) %}
{% for r in reducers if team > 1 %}
var<workgroup> {{ r.name }}_parts: array<{{ r.type }}, {{ threads }}>;
{% endfor %}
{% endmacro %}

{% macro reduce(round, length, team, apart, compute_terms) %}
{% for r in round %}
var {{ r.name }} = {{ r.neutral }};
{% endfor %}
for (var turn = 0; turn < {{ -(-length // team) }}; turn++) {
  let j = turn * {{ team }} + member;
{% if length % team %}
  if (j >= {{ length }}) { break; }
{% endif %}
{% for r in round %}
  var {{ r.name }}_term: {{ r.type }};
{% endfor %}
  {{ compute_terms | indent(2) }}
{% for r in round %}
  {{ r.name }} = {{ r.combine }}({{ r.name }}, {{ r.name }}_term);
{% endfor %}
}
{% if team > 1 %}
{% for r in round %}
{{ r.name }}_parts[thread] = {{ r.name }};
{% endfor %}
workgroupBarrier();
{# Four values into one at each step, which halves the barriers; every member does the last step for itself. #}
{% for left in [64, 16, 4] if left < team %}
if (member < {{ left }}) {
{% for r in round %}
{% for part in range(1, [team // left, 4] | min) %}
  {{ r.name }} = {{ r.combine }}({{ r.name }}, {{ r.name }}_parts[thread + {{ part * left * apart }}]);
{% endfor %}
  {{ r.name }}_parts[thread] = {{ r.name }};
{% endfor %}
}
workgroupBarrier();
{% endfor %}
{% for r in round %}
{{ r.name }} = {{ r.name }}_parts[thread - member * {{ apart }}];
{% for part in range(1, [team, 4] | min) %}
{{ r.name }} = {{ r.combine }}({{ r.name }}, {{ r.name }}_parts[thread + ({{ part }} - member) * {{ apart }}]);
{% endfor %}
{% endfor %}
{% endif %}
{% endmacro %}
