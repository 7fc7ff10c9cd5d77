{# Gives a thread its row y and column x in a grid of threads. Each four neighbours make a square, and each 32 a block of
   4 x 8. Threads that read one address of workgroup memory then lie side by side, which halves the time of a read. #}
{% macro stand(thread, columns) %}
{% if columns > 8 %}
let x = (({{ thread }} >> 1u) & 7) + (({{ thread }} >> 5u) & {{ columns // 8 - 1 }}) * 8;
let y = ({{ thread }} & 1) + (({{ thread }} >> 3u) & 2) + i32(u32({{ thread }}) / {{ 4 * columns }}u) * 4;
{%- else %}
let x = ({{ thread }} >> 1u) & {{ columns - 1 }};
let y = ({{ thread }} & 1) + i32(u32({{ thread }}) / {{ 2 * columns }}u) * 2;
{%- endif %}
{% endmacro %}
