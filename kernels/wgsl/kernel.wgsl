{# The frame of every shader. `group` numbers the workgroups, which may take two axes, and `thread` those in one. #}
{% block declarations %}{% endblock %}
@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group_id: vec3<u32>, @builtin(local_invocation_index) thread_id: u32) {
  let group = i32(group_id.x{% if grid[1] > 1 %} + group_id.y * {{ grid[0] }}u{% endif %});
  let thread = i32(thread_id);
{% if grid[0] * grid[1] > groups %}
  if (group >= {{ groups }}) { return; }
{% endif %}
{% block body %}{% endblock %}
}
