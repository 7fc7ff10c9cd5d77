{# Shared by rows and columns: `team` threads, `apart` apart, each take every team-th term and then combine them. #}
{% macro declare(reducers) %}
{% for r in reducers if team > 1 %}
var<workgroup> {{ r.name }}_parts: array<{{ r.type }}, {{ threads }}>;
{% endfor %}
{% endmacro %}

{% macro reduce(round, element, apart) %}
{% set steps = length // lanes %}
{% for r in round %}
var {{ r.name }} = {{ r.neutral }};
{% endfor %}
for (var trip = 0; trip < {{ -(-steps // team) }}; trip++) {
{# No branch, so that the loads of several trips can be under way at once. #}
  let j = {{ "min(trip * %d + member, %d)" % (team, steps - 1) if steps % team else "trip * %d + member" % team }};
{% for r in round %}
  var {{ r.name }}_term: {{ "vec4<%s>" % r.type if lanes > 1 else r.type }};
{% endfor %}
  {{ (assign_all_vec4 if lanes > 1 else assign_all)(terms(round), element, known) | indent(2) }}
{% for r in round %}
{% set term, both = r.name ~ "_term", r.combine ~ "(%s, %s)" %}
{% set term = both % (both % (term ~ ".x", term ~ ".y"), both % (term ~ ".z", term ~ ".w")) if lanes > 1 else term %}
  {{ r.name }} = {{ both % (r.name, "select(%s, %s, trip * %d + member == j)" % (r.neutral, term, team) if steps % team else term) }};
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
