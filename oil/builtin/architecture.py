"""Walls, counters, doors, pillars and railings."""

from collections.abc import Callable

import numpy as np

from oil.builtin import materials
from oil.builtin.canvas import Canvas, clip_unit, evaluate_peak, evaluate_triangle_wave
from oil.builtin.materials import BLACK, STEEL, STONE, WHITE, WOOD, draw_poster
from oil.builtin.plants import draw_trunk
from oil.builtin.sampler import Sampler

_WALL_MATERIALS = (
    materials.generate_plaster,
    materials.generate_plaster,
    materials.generate_concrete,
    materials.generate_concrete,
    materials.generate_brick,
    materials.generate_brick,
    materials.generate_masonry,
    materials.generate_tiles,
    materials.generate_tiles,
    materials.generate_planks,
    materials.generate_sheet_metal,
)
_SMOOTH_MATERIALS = (
    materials.generate_plaster,
    materials.generate_concrete,
    materials.generate_stone,
    materials.generate_paint,
)


def draw_wall(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with a random chest-high wall and its top slab, seen from slightly above."""
    canvas = Canvas(sampler, (128, 224), 1.35, sampler.sample_color(STONE), wear=1, max_slope=0.12)
    width = canvas.width
    texture = sampler.choose_item(_WALL_MATERIALS)(canvas)
    canvas.draw_silhouette((0.03, 0.03, width - 0.03, 2), texture)
    if sampler.sample_bool(0.3):
        plinth = (0.02, sampler.sample_uniform(0.55, 1.05), width - 0.02, 2)
        canvas.draw_box(plinth, sampler.choose_item(_SMOOTH_MATERIALS)(canvas) * 0.85, bevel=0.02)
    if sampler.sample_bool(0.3):
        left = sampler.sample_uniform(0.2, width - 1)
        draw_poster(canvas, (left, 0.32, left + sampler.sample_uniform(0.3, 0.8), sampler.sample_uniform(0.65, 1)))
    elif sampler.sample_bool(0.4):
        left = sampler.sample_uniform(0.4, width - 0.8)
        canvas.draw_box((left, 0.05, left + 0.35, 2), texture * 1.05, bevel=0.03, shadow=0.07)
    _draw_side_face(canvas, sampler.sample_uniform(0.12, 0.35))
    coping = sampler.choose_item((materials.generate_concrete, materials.generate_stone))(canvas)
    depth = sampler.sample_uniform(0.04, 0.14)
    joint_phase = (canvas.x + canvas.light_x * np.minimum(canvas.y, depth)) / sampler.sample_uniform(0.5, 1.1)
    coping *= 1 - 0.35 * clip_unit(1 - 70 * evaluate_triangle_wave(joint_phase))
    _draw_slab(canvas, coping, depth, sampler.sample_uniform(0.03, 0.09))
    return canvas


def draw_counter(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with a random reception desk or shop counter, with papers on its top."""
    canvas = Canvas(sampler, (128, 224), 1.1, sampler.sample_color(WOOD), wear=0.7, max_slope=0.12)
    width = canvas.width
    front_materials: list[Callable[[Canvas], np.ndarray]] = [
        materials.generate_wood,
        materials.generate_paint,
        materials.generate_steel,
        materials.generate_wood,
        materials.generate_plaster,
    ]
    front = sampler.choose_item(front_materials)(canvas)
    canvas.draw_silhouette((0.04, 0.1, width - 0.04, 2), front * 0.7)
    depth = sampler.sample_uniform(0.12, 0.26)
    panel_count = 2 + sampler.sample_index(4)
    panel_width = (width - 0.1) / panel_count
    has_handles = sampler.sample_bool(0.4)
    for index in range(panel_count):
        left = 0.05 + index * panel_width
        panel = (left + 0.005, depth, left + panel_width - 0.005, 1)
        canvas.draw_box(panel, front * sampler.sample_uniform(0.94, 1.05), bevel=0.012)
        if has_handles:
            handle = (left + 0.06, depth + 0.18, left + 0.08, depth + 0.32)
            canvas.draw_box(handle, sampler.sample_color(STEEL), shadow=0.015)
    if not has_handles and sampler.sample_bool(0.5):
        left = sampler.sample_uniform(0.2, width - 0.8)
        draw_poster(canvas, (left, depth + 0.17, left + sampler.sample_uniform(0.25, 0.6), depth + 0.55))
    _draw_side_face(canvas, sampler.sample_uniform(0.1, 0.3))
    top = materials.generate_wood(canvas, False) if sampler.sample_bool(0.4) else materials.generate_stone(canvas)
    top += 0.06 * canvas.sample_noise(96, 24, 3).clip(0, 3) * (canvas.y < depth)
    _draw_slab(canvas, top, depth, sampler.sample_uniform(0.03, 0.06))
    for _ in range(sampler.sample_index(3)):
        center = sampler.sample_uniform(0.3, width - 0.3)
        offset = canvas.x - center + canvas.y * sampler.sample_uniform(-0.8, 0.8)
        sheet = canvas.to_coverage(np.minimum(0.1 - np.abs(offset), 0.25 * depth - np.abs(canvas.y - 0.5 * depth)))
        canvas.tint(0.6 * sheet, sampler.sample_color(WHITE))
    return canvas


def _draw_slab(canvas: Canvas, texture: np.ndarray, depth: float, thickness: float) -> None:
    """Draw a slab such as a countertop along the top of `canvas`, in place, with `texture`, [3, H, W].

    Its top face is `depth` meters tall in the image, and its front edge `thickness` meters.
    """
    canvas.draw_box((0, depth, canvas.width, depth + thickness), texture * 0.85, bevel=0.012, shadow=0.08)
    rows = slice(int(depth * canvas.pixels_per_meter) + 1)
    inset = (depth - canvas.y[rows]) * 0.3
    canvas.color[:, rows] = texture[:, rows] * 1.18
    canvas.alpha[rows] = canvas.to_coverage(np.minimum(canvas.x, canvas.width - canvas.x) - inset)


def _draw_side_face(canvas: Canvas, face_width: float) -> None:
    """Darken a vertical strip of `canvas`, `face_width` meters wide, on its unlit side, so that it looks 3-D."""
    distance = (canvas.x if canvas.light_x > 0 else canvas.width - canvas.x) - face_width
    darkness = canvas.sampler.sample_uniform(0.2, 0.42)
    canvas.color *= 1 - darkness * clip_unit(0.5 - distance * 60) + 0.08 * evaluate_peak(distance * 50 - 1)


def draw_door(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with a random open door of wood, steel or glass, with its edge and its handle."""
    canvas = Canvas(sampler, (256, 96), 2.6, sampler.sample_color(WOOD), wear=0.8)
    width = canvas.width
    is_glazed = sampler.sample_bool(0.3)
    is_wooden = not is_glazed and sampler.sample_bool(0.7)
    leaf = materials.generate_wood(canvas) if is_wooden else materials.generate_paint(canvas, BLACK + WHITE + STEEL)
    canvas.draw_silhouette((0, 0, width, 3), leaf)
    if is_glazed:
        glass = materials.generate_glass(canvas) + sampler.choose_item((0, 0.1, 0.3))
        for top, bottom in ((0.1, 1.5), (1.6, 2.4)):
            canvas.draw_box((0.11, top, width - 0.11, bottom), glass, shadow=0.015)
    else:
        if sampler.sample_bool(0.5):
            canvas.draw_box(
                (0.2, 0.6, sampler.sample_uniform(0.4, 0.75), 1.35), materials.generate_glass(canvas), 0, 0.02
            )
        canvas.draw_box((0.04, 2.3, width - 0.04, 2.56), materials.generate_steel(canvas), bevel=0.01)
    if sampler.sample_bool(0.6):
        left = sampler.sample_uniform(0.15, 0.5)
        top = sampler.sample_uniform(0.8, 1.1)
        draw_poster(canvas, (left, top, left + 0.28, top + 0.38))
    metal = sampler.sample_color((*STEEL, 0x303030))
    x, direction = sampler.choose_item(((0.12, 1), (width - 0.12, -1)))
    if is_glazed:
        canvas.draw_shadow((x - 0.01, 1.2, x + 0.02, 1.85), 0.03)
        canvas.draw_tube([(x, 1.2), (x, 1.85)], 0.018, metal, gloss=0.6)
    else:
        canvas.draw_box((x - 0.025, 1.48, x + 0.025, 1.7), metal, bevel=0.012, shadow=0.02)
        canvas.draw_tube([(x, 1.55), (x + 0.14 * direction, 1.555)], 0.013, metal, gloss=0.6)
    _draw_side_face(canvas, 0.05)
    return canvas


def draw_pillar(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with a random round or square column, corner of a building, or tree trunk."""
    style = sampler.choose_item(("round", "round", "square", "square", "corner", "corner", "trunk"))
    if style == "trunk":
        return draw_trunk(sampler)
    canvas = Canvas(sampler, (320, 96 if style == "corner" else 64), 3.2, sampler.sample_color(STONE), wear=0.8)
    width = canvas.width
    texture = sampler.choose_item(_SMOOTH_MATERIALS if style == "round" else _WALL_MATERIALS[:9])(canvas)
    canvas.draw_silhouette((0, 0, width, 4), texture)
    # Seen from above, a horizontal line on a round column sags.
    offset = canvas.x * (2 / width) - 1
    y = canvas.y + 0.06 * offset * offset if style == "round" else canvas.y
    if sampler.sample_bool(0.4):
        base = sampler.choose_item(_SMOOTH_MATERIALS)(canvas) * 0.85
        canvas.tint(canvas.to_coverage(y - sampler.sample_uniform(2, 2.9)), base)
    if style == "round":
        canvas.color *= 1 - 0.25 * clip_unit(1 - 80 * evaluate_triangle_wave(y / sampler.sample_uniform(0.7, 1.3)))
    for _ in range(sampler.choose_item((0, 0, 1, 2))):
        left = sampler.sample_uniform(0.04, width - 0.3)
        top = sampler.sample_uniform(1.3, 2.1)
        draw_poster(canvas, (left, top, left + 0.24, top + sampler.sample_uniform(0.2, 0.4)))
    if style == "round":
        canvas.color *= canvas.compute_shading(offset, sampler.sample_uniform(0, 0.2))
    else:
        _draw_side_face(canvas, sampler.sample_uniform(0.15, 0.4) * width)
    return canvas


def draw_railing(sampler: Sampler) -> Canvas:
    """Return a new RGBA canvas with a random railing of bars, rails or tinted glass, sometimes with a banner."""
    metal = sampler.sample_color(STEEL + STEEL + WHITE + BLACK)
    canvas = Canvas(sampler, (128, 256), 1.15, metal, wear=0.7, max_slope=0.12)
    width = canvas.width
    metal = metal * (1 + 0.09 * canvas.sample_noise(16, 16, 4))
    gloss = sampler.sample_uniform(0.2, 0.7)
    style = sampler.choose_item(("bars", "bars", "bars", "rails", "glass"))
    upper_rail = sampler.sample_uniform(0.14, 0.26)
    rails = [upper_rail, 1.02]
    if style == "bars":
        spacing = sampler.sample_uniform(0.09, 0.15)
        radius = sampler.sample_uniform(0.012, 0.024)
        phase = canvas.x / spacing
        offset = (phase - np.rint(phase)) * spacing
        coverage = canvas.to_coverage(radius - np.abs(offset)) * ((canvas.y > upper_rail) & (canvas.y < 1.02))
        canvas.fill(coverage, metal * (0.85 * canvas.compute_shading(offset / radius, gloss)))
    elif style == "rails":
        rails = [0.24, 0.44, 0.64, 0.84, 1.02]
    else:
        opacity = clip_unit(0.62 + 0.1 * canvas.sample_noise(96, 24, 3)) * ((canvas.y > upper_rail) & (canvas.y < 1.02))
        canvas.fill(opacity, materials.generate_glass(canvas) + sampler.sample_color((0x506460, 0x687478)))
    for y in rails:
        canvas.draw_tube([(0.04, y), (width - 0.04, y)], 0.018, metal, gloss)
    post_count = 3 + sampler.sample_index(2)
    for index in range(post_count):
        x = 0.04 + index * (width - 0.08) / (post_count - 1)
        canvas.draw_tube([(x, 0.05), (x, 1.2)], 0.03, metal, gloss)
    handrail = materials.generate_wood(canvas, False) if sampler.sample_bool(0.25) else metal
    canvas.draw_tube([(0.04, 0.04), (width - 0.04, 0.04)], 0.034, handrail, gloss)
    if style != "glass" and sampler.sample_bool(0.35):
        left = sampler.sample_uniform(0.2, 1)
        draw_poster(canvas, (left, 0.2, left + sampler.sample_uniform(0.8, 1.4), sampler.sample_uniform(0.7, 0.95)))
    return canvas
