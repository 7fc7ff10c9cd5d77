{# The frame of every kernel. `group` numbers its workgroups, and `thread` the threads in one. It reaches its slots
   through load0, store0, load_vector0, store_vector0 and so on, which shader.wgsl supplies. #}
{% block declarations %}{% endblock %}
fn run(group: i32, thread_id: u32) {
  let thread = i32(thread_id);
{% block body %}{% endblock %}
}
