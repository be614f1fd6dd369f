"""Street furniture, luggage and umbrellas."""

import numpy as np

from oil.builtin import materials
from oil.builtin.canvas import Box, Canvas, clip_unit, evaluate_peak, evaluate_triangle_wave
from oil.builtin.materials import BLACK, FABRIC, PAINT, PRINT, STEEL, WHITE, draw_poster
from oil.builtin.sampler import Sampler

_BIN_COLORS = (0x34583C, 0x2C4C80, 0x404448, 0x2C2E30, 0x6C7074, 0x386448, 0xB09038)
_CABINET_COLORS = (0xB4B6B0, 0x989C9C, 0xC4C0B0, 0x405444, 0x70787C)
_CARDBOARD_COLORS = (0x9C8468, 0x8C7860, 0xA8947C, 0xBCB8B0)


def _draw_cuboid(canvas: Canvas, box: Box, depth: float, color: np.ndarray) -> None:
    """Draw a shaded cuboid on `canvas`. Its front is `box`, and its top and right faces recede by `depth` meters."""
    left, top, right, bottom = box
    x = canvas.x
    y = canvas.y
    top_depth = np.maximum(top - y, 0)
    side_depth = np.maximum(x - right, 0)
    distance = np.minimum(x - left - top_depth, bottom - y - side_depth)
    distance = np.minimum(distance, depth - np.maximum(top_depth, side_depth))
    top_face = canvas.to_coverage(top - y - side_depth)
    side_face = canvas.to_coverage(x - right) * (1 - top_face)
    shading = 1 + 0.22 * top_face - (0.3 - 0.1 * canvas.light_x) * side_face
    canvas.fill(canvas.to_coverage(distance), color * shading)


def draw_bin(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with a random plastic bin on wheels, or a round metal litter bin."""
    is_round = sampler.sample_bool(0.45)
    color = sampler.sample_color(_BIN_COLORS)
    canvas = Canvas(sampler, (160, 96), 1.0, color, wear=1)
    center = canvas.width / 2
    x = canvas.x - center
    y = canvas.y
    texture = color * (1 + 0.04 * canvas.sample_noise(16, 16, 4)) + 0.025 * canvas.sample_noise(96, 24, 3).clip(0, 3)
    if is_round:
        if sampler.sample_bool(0.6):
            texture = materials.generate_steel(canvas)
        offset = x / 0.28
        sag = 0.075 * np.sqrt(clip_unit(1 - offset * offset))
        level = y - sag
        side = canvas.to_coverage(0.28 - np.abs(x))
        bands = 1 - 0.4 * evaluate_peak((level - 0.14) * 80) - 0.4 * evaluate_peak((level - 0.84) * 80)
        if sampler.sample_bool(0.5):
            bands = bands - 0.35 * clip_unit(1 - 5 * evaluate_triangle_wave(offset * 5)) * (
                (level > 0.16) & (level < 0.82)
            )
        body = side * canvas.to_coverage(np.minimum(y - 0.08, 0.92 - level))
        canvas.fill(body, texture * (bands * canvas.compute_shading(offset, 0.35)))
        distance = np.sqrt(offset * offset + (y - 0.08) * (y - 0.08) / (0.075 * 0.075))
        canvas.fill(clip_unit((1 - distance) * 14 + 0.5), texture * (0.2 + 1.05 * clip_unit((distance - 0.62) * 8)))
    else:
        for wheel_x in (0.03, canvas.width - 0.09):
            canvas.draw_box((wheel_x, 0.8, wheel_x + 0.06, 1), sampler.sample_color(BLACK), 0.025, 0.02)
        half_width = 0.275 - 0.055 * y
        offset = x / half_width
        molding = 0.2 * evaluate_peak((offset + 0.62) * 14) - 0.3 * evaluate_peak((offset - 0.62) * 14)
        body_x = half_width - np.abs(x)
        body_y = np.minimum(y - 0.1, 0.98 - y)
        body = canvas.to_coverage(np.minimum(body_x, body_y))
        canvas.fill(body, texture * (canvas.compute_shading(offset * offset * offset, 0.05) + molding))
        canvas.draw_box((0.01, 0.14, canvas.width - 0.01, 0.2), texture, 0.01, 0.015, shadow=0.07)
        lid = texture if sampler.sample_bool(0.6) else materials.generate_paint(canvas, _BIN_COLORS)
        top_x = 0.23 + 0.55 * y - np.abs(x)
        top_y = np.minimum(y, 0.12 - y)
        top_face = canvas.to_coverage(np.minimum(top_x, top_y))
        canvas.fill(top_face, lid * (1.15 + y) + 0.06)
        canvas.draw_box((0.06, 0.025, canvas.width - 0.06, 0.085), lid * 1.2 + 0.06, 0.02, 0.012)
        canvas.draw_box((0, 0.105, canvas.width, 0.145), lid, 0.015, 0.012, shadow=0.02)
    if sampler.sample_bool(0.4):
        draw_poster(canvas, (center - 0.1, 0.33, center + 0.1, 0.55))
    else:
        canvas.draw_text((center - 0.13, 0.37, center + 0.13, 0.53), 0.07, sampler.sample_color(WHITE) * 0.85)
    return canvas


def draw_cabinet(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with a random utility cabinet with doors, vents and stickers."""
    canvas = Canvas(sampler, (160, sampler.choose_item((96, 128))), 1.35, sampler.sample_color(STEEL), wear=1.1)
    paint = materials.generate_paint(canvas, _CABINET_COLORS)
    canvas.color[:] = paint
    depth = sampler.sample_uniform(0.08, 0.15)
    right = canvas.width - depth
    _draw_cuboid(canvas, (0.015, depth, right, 1.35), depth, paint)
    door_count = 1 if right < 0.8 else 2
    door_width = (right - 0.07) / door_count
    for index in range(door_count):
        left = 0.045 + index * door_width
        canvas.draw_box((left, depth + 0.08, left + door_width - 0.012, 1.2), paint, bevel=0.01, shadow=0.012)
        for top in (0.92, 0.96, 1.0, 1.04, 1.08):
            canvas.draw_box((left + 0.09, top, left + door_width - 0.1, top + 0.014), paint * 0.45)
        canvas.draw_box((left + 0.03, 0.6, left + 0.06, 0.72), sampler.sample_color(BLACK + STEEL), shadow=0.015)
    canvas.draw_box((0, depth, right + 0.01, depth + 0.04), paint, bevel=0.01, shadow=0.04)
    for _ in range(1 + sampler.sample_index(2)):
        left = sampler.sample_uniform(0.12, right - 0.3)
        top = sampler.sample_uniform(0.3, 0.6)
        draw_poster(
            canvas, (left, top, left + sampler.sample_uniform(0.12, 0.25), top + sampler.sample_uniform(0.12, 0.3))
        )
    return canvas


def draw_cartons(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with a random stack of taped cardboard boxes."""
    canvas = Canvas(sampler, (128, 96), 1.0, sampler.sample_color(_CARDBOARD_COLORS[:3]), wear=1.2)
    depth = 0.1
    count = 2 + sampler.sample_index(2)
    height = (1 - depth) / count
    for index in range(count):
        left = sampler.sample_uniform(0, 0.04 + 0.04 * index)
        right = canvas.width - depth - sampler.sample_uniform(0, 0.04 + 0.04 * index)
        bottom = 1 - index * height
        top = bottom - height
        cardboard = sampler.sample_color(_CARDBOARD_COLORS) * (1 + 0.06 * canvas.sample_noise(16, 16, 4))
        canvas.draw_shadow((left, top, right, bottom), 0.03)
        _draw_cuboid(canvas, (left, top, right, bottom), depth, cardboard)
        canvas.draw_box((left, top, right, bottom), cardboard, bevel=0.025)
        middle = (left + right) / 2
        canvas.draw_box((middle - 0.025, top, middle + 0.025, top + 0.09), cardboard * sampler.sample_uniform(0.7, 1.2))
        ink = sampler.sample_color(BLACK + PRINT[:2]) * 0.7 + cardboard[:, :1, :1] * 0.3
        canvas.draw_text(
            (left + 0.04, top + 0.12, middle + 0.05, bottom - 0.04), sampler.sample_uniform(0.05, 0.1), ink
        )
        if sampler.sample_bool(0.6):
            draw_poster(canvas, (right - 0.16, top + 0.1, right - 0.04, top + 0.22))
    return canvas


def draw_sign_stand(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with a random framed poster on legs."""
    frame = sampler.sample_color(STEEL + BLACK + materials.WOOD[:2])
    canvas = Canvas(sampler, (160, sampler.choose_item((96, 96, 128))), 1.3, frame, wear=1, max_slope=0.2)
    width = canvas.width
    bottom = sampler.sample_uniform(0.85, 1.18)
    canvas.draw_tube([(width - 0.08, 0.04), (width - 0.02, 1.22)], 0.016, frame * 0.6)
    canvas.draw_tube([(0.08, 0.04), (0.13, 1.22)], 0.016, frame * 0.6)
    canvas.draw_box((0.03, 0.01, width - 0.08, bottom), frame, bevel=0.015)
    draw_poster(canvas, (0.06, 0.045, width - 0.11, bottom - 0.035))
    canvas.color += 0.07 * canvas.sample_noise(96, 24, 3).clip(0, 3)
    for x in (0.035, width - 0.085):
        canvas.draw_tube([(x, 0.02), (x, 1.3)], 0.02, frame, gloss=0.5)
    return canvas


def draw_bench(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with a random slatted park bench, seen from behind."""
    iron = sampler.sample_color(BLACK + PAINT[:1])
    canvas = Canvas(sampler, (96, 192), 0.85, sampler.sample_color(materials.WOOD) * 0.7, wear=1)
    width = canvas.width
    wood = materials.generate_wood(canvas, is_vertical=False)
    for x in (0.2, width - 0.2):
        canvas.draw_tube([(x + 0.06, 0.35), (x + 0.08, 0.74)], 0.022, iron)
    canvas.draw_box((0.06, 0.3, width - 0.01, 0.5), wood * 0.55)
    for index in range(4):
        top = 0.005 + index * 0.118
        slat = wood * sampler.sample_uniform(0.85, 1.1)
        canvas.draw_box((0.01, top, width - 0.05, top + 0.095), slat, 0.008, 0.015, shadow=0.02)
    for x in (0.2, width - 0.2):
        canvas.draw_tube([(x, 0.03), (x + 0.01, 0.5), (x - 0.03, 0.84)], 0.026, iron)
    return canvas


def draw_suitcase(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with a random upright suitcase with a ribbed shell or fabric pockets."""
    color = sampler.sample_color(FABRIC + STEEL[:1])
    canvas = Canvas(sampler, (160, 96), 0.75, color, wear=0.5, max_slope=0.15)
    width = canvas.width
    black = sampler.sample_color(BLACK)
    for x in (0.06, width - 0.13, width - 0.05):
        canvas.draw_box((x - 0.028, 0.692, x + 0.028, 0.748), black, 0.028, 0.015)
    canvas.draw_tube([(0.16, 0.07), (0.17, 0.015), (width - 0.17, 0.015), (width - 0.16, 0.07)], 0.012, black)
    shell = color * (1 + 0.05 * canvas.sample_noise(24, 24, 3))
    canvas.draw_box((0.04, 0.045, width, 0.68), shell * 0.65, 0.05, 0.04)
    canvas.draw_box((0.02, 0.06, width - 0.04, 0.69), black, 0.05)
    front = (0, 0.07, width - 0.055, 0.7)
    if sampler.sample_bool(0.55):
        phase = (canvas.x if sampler.sample_bool(0.5) else canvas.y) / sampler.sample_uniform(0.05, 0.09)
        ribs = clip_unit(1 - 7 * evaluate_triangle_wave(phase)) - clip_unit(1 - 7 * evaluate_triangle_wave(phase + 0.2))
        highlight = evaluate_peak((canvas.x - 0.2 - 0.15 * canvas.light_x) * 9) * (0.75 - canvas.y)
        canvas.draw_box(front, shell * (1 + 0.22 * ribs) + highlight * (0.25 + 0.15 * ribs), 0.055, 0.045)
    else:
        canvas.draw_box(front, shell, 0.05, 0.04)
        for top, bottom in ((0.13, 0.3), (0.34, 0.64)):
            canvas.draw_box((0.045, top, width - 0.1, bottom), shell * 1.08, 0.025, 0.025, shadow=0.015)
            canvas.draw_tube([(0.06, top + 0.025), (width - 0.115, top + 0.025)], 0.004, black)
    canvas.draw_box((0.17, 0.1, 0.22, 0.115), sampler.sample_color(STEEL))
    return canvas


def draw_umbrella(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with a random open umbrella of one color."""
    color = sampler.sample_color(FABRIC)
    canvas = Canvas(sampler, (128, 160), 0.92, color, wear=0.15, max_slope=0.22)
    radius = canvas.width / 2 - 0.01
    x = canvas.x - canvas.width / 2
    canvas.draw_tube([(radius, 0.01), (radius + 0.02, 0.9)], 0.007, sampler.sample_color(STEEL + BLACK))
    dome_height = sampler.sample_uniform(0.36, 0.44)
    latitude = (canvas.y - 0.03) / dome_height
    parallel_radius = radius * np.sqrt(clip_unit(latitude * (1.7 - 0.7 * np.minimum(latitude, 1)))) + 1e-4
    longitude = np.clip(x / parallel_radius, -1, 1)
    # The cubic term narrows the panels toward the sides, as an arcsine would.
    phase = longitude * (1.3 + 0.6 * longitude * longitude) + sampler.sample_uniform(4, 5)
    rib_distance = evaluate_triangle_wave(phase)
    hem = 0.03 + dome_height + 0.13 * np.sqrt(clip_unit(1 - x * x / (radius * radius)))
    hem = hem - 0.14 * rib_distance * (1 - rib_distance)
    coverage = canvas.to_coverage(np.minimum(0.6 * (parallel_radius - np.abs(x)), hem - canvas.y)) * (latitude > 0)
    panel = phase.astype(np.intp)
    facing = (np.floor(phase) - 4) * (0.09 * canvas.light_x) + 0.3 * sampler.sample_array(8).take(panel)
    shading = 1.05 + facing - 0.28 * latitude - 0.4 * rib_distance + 0.05 * canvas.sample_noise(24, 6, 2)
    sheen = evaluate_peak((longitude - 0.6 * canvas.light_x) * 1.5) * evaluate_peak((latitude - 0.3) * 2)
    canvas.fill(coverage, color * shading + sheen * (0.3 - 0.45 * rib_distance))
    return canvas
